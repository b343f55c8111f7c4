#include "models/files/folder_tensors.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"

namespace strata::models {
namespace {

using Shape = std::vector<int64_t>;

constexpr char kNf4State[] = ".quant_state.bitsandbytes__nf4";
constexpr std::string_view kMxfp4Codes = "_blocks", kFp8Type = "F8_E4M3";

// The method that a tensor's name betrays, if Strata does not read it.
std::optional<std::string_view> foreign_method_of(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kEnds[] = {
      {".qweight", "GPTQ or AWQ"},
      {".qzeros", "GPTQ or AWQ"},
      {".quant_state.bitsandbytes__fp4", "bitsandbytes' fp4"},
      {".SCB", "bitsandbytes' int8"},
      {".weight_packed", "compressed-tensors"},
      {".weight_scale", "compressed-tensors or ModelOpt"},
      {".W_q", "HQQ"},
      {".gate_up_projs.0.weight", "Unsloth's own modules for experts"}};
  for (const auto& [end, method] : kEnds) {
    if (name.ends_with(end)) return method;
  }
  return std::nullopt;
}

// The tensor that would have to exist for one of this name to make sense.
std::optional<std::string> missing_part_for(const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> kEnds[] = {
      {".weight.absmax", ".weight.quant_state.bitsandbytes__nf4"},
      {"_proj_scales", "_proj_blocks"},
      {".weight_scale_inv", ".weight"},
      {"_proj_scale_inv", "_proj"}};
  for (const auto& [end, other] : kEnds) {
    if (name.ends_with(end)) return name.substr(0, name.size() - end.size()) + std::string(other);
  }
  return std::nullopt;
}

InputError fault_of(const TensorInFile& source, std::string_view problem,
                    std::string_view advice = "Download or quantize the model again.") {
  return InputError("{}: tensor {} {}. {}", source.file->path().string(), quote(source.tensor->name), problem,
                    advice);
}

// Nothing for a shape without elements, or with more than a file could hold.
std::optional<int64_t> elements_in(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent <= 0 || __builtin_mul_overflow(count, extent, &count) || count > int64_t{1} << 48) return {};
  }
  return count;
}

void require_form(const TensorInFile& part, std::string_view type, const Shape& shape,
                  const std::string& of) {
  if (part.tensor->type == type && part.tensor->shape == shape) return;
  throw fault_of(part, fmt::format("is {} {}, but {} needs {} {}", quote(part.tensor->type),
                                   format_shape(part.tensor->shape), of, type, format_shape(shape)));
}

// What bitsandbytes writes as JSON into a tensor of bytes.
struct Nf4State {
  Shape shape;
  DType dtype = DType::f32;
  std::optional<float> nested_offset;  // with double quantization
};

Nf4State read_nf4_state(const TensorInFile& source) {
  constexpr int64_t kMostBytes = 4096;
  if (source.tensor->bytes > kMostBytes)
    throw fault_of(source, fmt::format("has {} bytes, too many for a state", source.tensor->bytes));
  const Json json =
      Json::parse(source.file->read_at(source.tensor->offset, source.tensor->bytes),
                  fmt::format("{}: tensor {}", source.file->path().string(), quote(source.tensor->name)));
  const auto require = [&](bool holds, std::string_view key, std::string_view wanted) {
    if (holds) return;
    const Json& value = member_at(json, key);
    throw fault_of(source,
                   fmt::format("has the {} {}, and Strata reads only {}", key,
                               quote(value.string() != nullptr ? *value.string() : value.dump()), wanted),
                   "Use the model's unquantized release, with model.quantize: nf4 if memory is short.");
  };
  require(text_at(json, "quant_type") == "nf4", "quant_type", "nf4");
  require(number_at(json, "blocksize", 0) == block_of(Quantization::nf4), "blocksize", "64");

  Nf4State state;
  const std::string_view dtype = text_at(json, "dtype");
  require(dtype == "float32" || dtype == "bfloat16" || dtype == "float16", "dtype",
          "float32, bfloat16 and float16");
  state.dtype = dtype == "float32" ? DType::f32 : dtype == "bfloat16" ? DType::bf16 : DType::f16;
  for (const Json& extent : items_at(json, "shape"))
    state.shape.push_back(extent.integer() != nullptr ? *extent.integer() : 0);
  require((state.shape.size() == 2 || state.shape.size() == 3) && elements_in(state.shape), "shape",
          "matrices and stacks of them");
  if (json.find("nested_blocksize") == nullptr && json.find("nested_offset") == nullptr) return state;

  require(number_at(json, "nested_blocksize", 0) == 256, "nested_blocksize", "256");
  require(text_at(json, "nested_dtype") == "float32", "nested_dtype", "float32");
  const double offset = number_at(json, "nested_offset", NAN);
  require(std::fabs(offset) <= std::numeric_limits<float>::max(), "nested_offset", "finite numbers");
  state.nested_offset = static_cast<float>(offset);
  return state;
}

// Blocks of 128 by 128, or one scale for each matrix. `transformers` stacks the scales of an expert's two
// matrices as it does their rows.
std::optional<QuantizedTensor::Grid> find_fp8_grid(const StoredTensor& codes, const Shape& scales) {
  const int64_t stacked = codes.shape.size() == 3 ? codes.shape[0] : 1;
  const int64_t rows = codes.shape.end()[-2], columns = codes.shape.back();
  const auto blocks = [](int64_t size) { return divide_up(size, block_of(Quantization::fp8)); };
  if (elements_in(scales) == 1) return {{.matrix_rows = stacked * rows}};
  if (scales == Shape{stacked}) return {{.matrix_rows = rows}};

  const bool may_be_two = codes.name.ends_with(".gate_up_proj") && rows % 2 == 0;
  for (int64_t matrices = may_be_two ? 2 : 1; matrices > 0; --matrices) {
    const int64_t height = rows / matrices;
    for (const QuantizedTensor::Grid grid :
         {QuantizedTensor::Grid{height, blocks(height), blocks(columns)}, QuantizedTensor::Grid{height}}) {
      Shape expected = codes.shape;
      expected.end()[-2] = matrices * grid.rows;
      expected.back() = grid.columns;
      if (scales == expected) return grid;
    }
  }
  return std::nullopt;
}

// Takes the tensors that belong together out of those of a folder.
class TensorJoiner {
 public:
  explicit TensorJoiner(const std::vector<WeightFile>& files) {
    for (const WeightFile& weights : files) {
      for (const StoredTensor& tensor : weights.tensors) {
        all_.push_back({&weights.file, &tensor});
        left_[tensor.name] = all_.back();
      }
    }
  }

  std::vector<FolderTensor> join() {
    for (const TensorInFile& each : all_) {
      if (const auto method = foreign_method_of(each.tensor->name))
        throw fault_of(each, fmt::format("is quantized with {}", *method), kQuantizationAdvice);
    }
    const bool has_fp8_scales = std::ranges::any_of(
        all_, [](const TensorInFile& each) { return each.tensor->name.ends_with("_scale_inv"); });
    for (const TensorInFile& each : all_) {
      const std::string& name = each.tensor->name;
      if (!left_.contains(name)) continue;
      if (name.ends_with(kNf4State)) {
        join_nf4(each);
      } else if (name.ends_with("_proj_blocks")) {
        join_mxfp4(each);
      } else if (each.tensor->type == kFp8Type) {
        join_fp8(each, has_fp8_scales);
      }
    }
    return list();
  }

 private:
  std::optional<TensorInFile> take_if_present(const std::string& name) {
    const auto node = left_.extract(name);
    return node.empty() ? std::nullopt : std::optional(node.mapped());
  }

  TensorInFile take(const std::string& name, const TensorInFile& needed_by) {
    if (const std::optional<TensorInFile> found = take_if_present(name)) return *found;
    throw fault_of(needed_by, fmt::format("needs {}, which is missing", quote(name)));
  }

  // It takes the place of its codes.
  void add(const std::string& name, const Shape& shape, QuantizedTensor tensor) {
    tensor.columns = shape.back();
    tensor.rows = elements_in(shape).value() / tensor.columns;
    joined_[tensor.codes.tensor] = {
        {.name = name, .shape = shape}, tensor.codes.file, std::make_shared<const QuantizedTensor>(tensor)};
  }

  void join_nf4(const TensorInFile& source) {
    const std::string name = source.tensor->name.substr(0, source.tensor->name.rfind(kNf4State));
    const Nf4State state = read_nf4_state(take(source.tensor->name, source));
    const int64_t elements = elements_in(state.shape).value();
    const std::string of = fmt::format("the shape {} in its quant_state", format_shape(state.shape));
    QuantizedTensor tensor = {.format = state.nested_offset ? Quantization::nf4 : Quantization::nf4_single,
                              .decoded_as = state.dtype,
                              .codes = take(name, source)};
    // Whatever dtype bnb_4bit_quant_storage gave them, they are just bytes.
    if (tensor.codes.tensor->bytes != divide_up(elements, 2)) {
      throw fault_of(tensor.codes, fmt::format("has {} bytes, but {} needs {}", tensor.codes.tensor->bytes,
                                               of, divide_up(elements, 2)));
    }
    const auto part = [&](const char* end, std::string_view type, int64_t count) {
      const TensorInFile found = take(name + end, tensor.codes);
      require_form(found, type, {count}, of);
      return found;
    };
    tensor.scales =
        part(".absmax", state.nested_offset ? "U8" : "F32", divide_up(elements, block_of(tensor.format)));
    if (state.nested_offset) {
      tensor.nested_map = part(".nested_quant_map", "F32", 256);
      tensor.nested_scales = part(".nested_absmax", "F32", divide_up(elements, kNestedWeights));
      tensor.nested_offset = *state.nested_offset;
    }
    const TensorInFile map = part(".quant_map", "F32", kNf4Levels.size());
    std::array<float, 16> levels = {};
    map.read_floats(0, levels);
    if (levels != kNf4Levels) throw fault_of(map, "has other levels than those of NF4", kQuantizationAdvice);
    add(name, state.shape, tensor);
  }

  void join_mxfp4(const TensorInFile& source) {
    constexpr int64_t kBlock = block_of(Quantization::mxfp4);
    const StoredTensor& codes = *source.tensor;
    if (codes.type != "U8" || codes.shape.size() != 4 || codes.shape[3] != kBlock / 2 ||
        !elements_in(codes.shape)) {
      throw fault_of(source, fmt::format("is {} {}, but MXFP4 is U8 [experts, outputs, inputs / 32, 16]",
                                         quote(codes.type), format_shape(codes.shape)));
    }
    const std::string name = codes.name.substr(0, codes.name.size() - kMxfp4Codes.size());
    const TensorInFile scales = take(name + "_scales", source);
    require_form(scales, "U8", {codes.shape.begin(), codes.shape.end() - 1},
                 fmt::format("the shape {} of its blocks", format_shape(codes.shape)));
    add(name, {codes.shape[0], codes.shape[1], codes.shape[2] * kBlock},
        {.format = Quantization::mxfp4, .codes = take(codes.name, source), .scales = scales});
  }

  // In a folder without any scales, a tensor that is carried may be of this dtype as of any other.
  void join_fp8(const TensorInFile& source, bool needs_scales) {
    const StoredTensor& codes = *source.tensor;
    const std::string stem =
        codes.name.ends_with(".weight") ? codes.name.substr(0, codes.name.rfind('.') + 1) : codes.name + "_";
    std::string scales_name = codes.name + "_scale_inv";
    for (const char* other : {"scale", "qscale_weight"}) {
      if (!left_.contains(scales_name) && left_.contains(stem + other)) scales_name = stem + other;
    }
    if (!needs_scales && !left_.contains(scales_name)) return;
    const TensorInFile scales = take(scales_name, source);
    take_if_present(stem + "activation_scale");  // activations are not quantized with it
    if ((codes.shape.size() != 2 && codes.shape.size() != 3) || !elements_in(codes.shape))
      throw fault_of(source, fmt::format("has shape {}, which is no matrix", format_shape(codes.shape)));
    const std::string& type = scales.tensor->type;
    if (!float_dtype_of(type) && type != "F8_E8M0" && type != "U8")
      throw fault_of(scales, fmt::format("has dtype {}, but a scale is a float or an exponent", quote(type)));
    const std::optional<QuantizedTensor::Grid> grid = find_fp8_grid(codes, scales.tensor->shape);
    if (!grid) {
      throw fault_of(scales,
                     fmt::format("has shape {}, which for weights of {} is neither one scale for each block "
                                 "of 128 by 128 nor one for each matrix",
                                 format_shape(scales.tensor->shape), format_shape(codes.shape)),
                     kQuantizationAdvice);
    }
    add(codes.name, codes.shape,
        {.format = Quantization::fp8, .codes = take(codes.name, source), .scales = scales, .grid = *grid});
  }

  DType commonest_float() const {
    std::map<DType, int64_t> elements;
    DType commonest = DType::f32;
    for (const auto& [name, each] : left_) {
      const std::optional<DType> dtype = float_dtype_of(each.tensor->type);
      if (!dtype) continue;
      elements[*dtype] += each.tensor->bytes / size_of(*dtype);
      if (elements[*dtype] > elements[commonest]) commonest = *dtype;
    }
    return commonest;
  }

  void check_stands_alone(const TensorInFile& source) const {
    const std::optional<std::string> other = missing_part_for(source.tensor->name);
    if (!other) return;
    const auto found = left_.find(*other);
    if (found == left_.end())
      throw fault_of(source, fmt::format("needs {}, which is missing", quote(*other)));
    throw fault_of(found->second,
                   fmt::format("has scales, but its dtype is {} and not {}",
                               quote(found->second.tensor->type), kFp8Type),
                   kQuantizationAdvice);
  }

  std::vector<FolderTensor> list() {
    const DType floats = commonest_float();
    std::vector<FolderTensor> tensors;
    for (const TensorInFile& each : all_) {
      if (left_.contains(each.tensor->name)) {
        check_stands_alone(each);
        tensors.push_back({*each.tensor, each.file});
      } else if (const auto found = joined_.find(each.tensor); found != joined_.end()) {
        FolderTensor& tensor = tensors.emplace_back(std::move(found->second));
        const DType dtype = is_nf4(tensor.quantized->format) ? tensor.quantized->decoded_as : floats;
        tensor.stored.type = safetensors_type_of(dtype);
        tensor.stored.bytes = tensor.quantized->rows * tensor.quantized->columns * size_of(dtype);
      }
    }
    return tensors;
  }

  std::vector<TensorInFile> all_;
  std::map<std::string_view, TensorInFile> left_;
  std::map<const StoredTensor*, FolderTensor> joined_;  // by their codes
};

}  // namespace

void FolderTensor::read(int64_t first, std::span<float> values) const {
  if (quantized) return quantized->decode(first, values);
  TensorInFile{file, &stored}.read_floats(first, values);
}

std::vector<FolderTensor> list_folder_tensors(const std::vector<WeightFile>& files) {
  return TensorJoiner(files).join();
}

std::optional<std::string> first_quantized_tensor(const std::filesystem::path& folder) {
  std::vector<WeightFile> files;
  try {
    Reporter silent;
    files = open_weight_files(folder, silent);
  } catch (const InputError&) {
    return std::nullopt;
  }
  std::optional<std::string> by_dtype;
  for (const WeightFile& weights : files) {
    for (const StoredTensor& tensor : weights.tensors) {
      if (foreign_method_of(tensor.name)) return tensor.name;
      const bool is_weight = tensor.name.find("weight") != std::string::npos;
      if (!by_dtype && is_weight && !float_dtype_of(tensor.type)) by_dtype = tensor.name;
    }
  }
  return by_dtype;
}

}  // namespace strata::models
