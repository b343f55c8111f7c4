#include "models/files/weight_reader.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "models/files/transpose.h"

namespace strata::models {
namespace {

constexpr int64_t kChunkElements = int64_t{1} << 17;  // small enough to stay in cache between two passes

// Takes away what DistributedDataParallel, torch.compile and PEFT add to a name.
std::string unwrap(std::string name) {
  constexpr std::string_view kCompiled = "_orig_mod.";  // blocks may be compiled one by one
  for (size_t at = 0; (at = name.find(kCompiled, at)) != std::string::npos;) name.erase(at, kCompiled.size());
  for (const std::string_view wrapper : {"module.", "base_model.model.", "module."}) {
    if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
  }
  return name;
}

// Masks and tables that old releases of `transformers` saved. The first dot keeps "c_attn.bias" out.
bool is_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

bool is_carried(const std::string& name, const FileNaming& naming) {
  return std::ranges::any_of(naming.carried, [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
  });
}

bool is_mxfp4(const FolderTensor& tensor) {
  return tensor.quantized && tensor.quantized->format == Quantization::mxfp4;
}

// bitsandbytes turns GPT-2's matrices before it quantizes them, and MXFP4 does the same to gpt-oss's experts.
bool is_turned(const FolderTensor& tensor, bool stored_transposed) {
  return is_mxfp4(tensor) || (stored_transposed && tensor.quantized && is_nf4(tensor.quantized->format));
}

void check_tensor(const FolderTensor& tensor, std::vector<int64_t> expected, bool stored_transposed) {
  const StoredTensor& stored = tensor.stored;
  const std::string path = tensor.file->path();
  if (stored.type == "F8_E4M3") {
    throw InputError("{}: tensor {} needs {}, which is missing. Download or quantize the model again.", path,
                     quote(stored.name), quote(stored.name + "_scale_inv"));
  }
  if (!float_dtype_of(stored.type)) {
    throw InputError("{}: tensor {} has dtype {}, which is not F32, F16 or BF16, and has no quant_state. {}",
                     path, quote(stored.name), quote(stored.type), kQuantizationAdvice);
  }
  if (is_turned(tensor, stored_transposed) && expected.size() >= 2)
    std::swap(expected.back(), expected.end()[-2]);
  if (stored.shape != expected) {
    throw InputError(
        "{}: tensor {} has shape {}, but config.json implies {}. Use the config.json of these weights.", path,
        quote(stored.name), format_shape(stored.shape), format_shape(expected));
  }
}

// The forms in which files may hold an expert's parameter.
std::vector<ExpertFiles> forms_of(const Parameter& parameter, const FileNaming& naming) {
  const bool is_separate = naming.experts == ExpertFiles::separate || naming.experts == ExpertFiles::mixtral;
  if (is_separate && !parameter.is_adapter) return {naming.experts, ExpertFiles::fused};
  return {naming.experts};
}

}  // namespace

WeightReader::WeightReader(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                           const FileNaming& naming, Reporter& reporter)
    : WeightReader(folder, open_weight_files(folder, reporter), parameters, naming) {}

WeightReader::WeightReader(const std::filesystem::path& folder, std::vector<WeightFile> files,
                           const std::vector<Parameter>& parameters, const FileNaming& naming)
    : files_(std::make_shared<const std::vector<WeightFile>>(std::move(files))),
      carried_{.spelling = naming.in_files(), .experts = naming.experts} {
  const ExpertLayout layout(parameters);
  Shapes wanted;
  std::set<std::string> transposed;
  for (const Parameter& parameter : parameters) {
    if (parameter.stored_transposed) transposed.insert(parameter.name);
    for (const ExpertFiles form : forms_of(parameter, naming)) {
      const std::vector<StoredPart> parts = layout.parts_of(parameter, form);
      if (parts.empty()) wanted[parameter.name] = parameter.stored_shape();
      for (const StoredPart& part : parts) wanted[part.tensor] = part.shape;
    }
  }
  if (!naming.tied_copy.empty()) wanted[naming.tied_copy] = wanted.at(naming.tied_source);
  locate_tensors(wanted, transposed, naming);
  resolve_tie(naming);
  for (const Parameter& parameter : parameters) choose_parts(parameter, layout, naming);
  check_whole(folder, parameters, layout);
}

// Layers may differ in their form. The export has that of the first.
void WeightReader::choose_parts(const Parameter& parameter, const ExpertLayout& layout,
                                const FileNaming& naming) {
  const FolderTensor* earlier = nullptr;
  for (const ExpertFiles form : forms_of(parameter, naming)) {
    std::vector<StoredPart> parts = layout.parts_of(parameter, form);
    const auto present =
        std::ranges::find_if(parts, [&](const StoredPart& part) { return locations_.contains(part.tensor); });
    if (present == parts.end()) continue;
    const FolderTensor& location = locations_.at(present->tensor);
    if (earlier != nullptr) {
      throw InputError("{}: tensors {} and {} hold the same expert. Keep one.",
                       location.file->path().string(), quote(earlier->stored.name),
                       quote(location.stored.name));
    }
    earlier = &location;
    if (parts_.empty()) carried_.experts = form;
    parts_[parameter.name] = std::move(parts);
  }
}

void WeightReader::check_whole(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                               const ExpertLayout& layout) const {
  std::set<std::string> all;
  std::vector<std::string> missing;
  for (const Parameter& parameter : parameters) {
    const auto chosen = parts_.find(parameter.name);
    std::vector<StoredPart> parts =
        chosen != parts_.end() ? chosen->second : layout.parts_of(parameter, carried_.experts);
    if (parts.empty()) parts.push_back({parameter.name});
    for (const StoredPart& part : parts) {
      if (all.insert(part.tensor).second && !locations_.contains(part.tensor)) missing.push_back(part.tensor);
    }
  }
  if (missing.empty()) return;
  const bool only_head = missing == std::vector<std::string>{"lm_head.weight"};
  const ExpertFiles form = parameters.front().is_adapter ? ExpertFiles::fused : carried_.experts;
  throw InputError(
      "{}: the weights lack {} of the model's {} tensors, starting with {}. {}", folder.string(),
      missing.size(), all.size(), quote(name_in_files(carried_.spelling.spell(missing.front()), form)),
      only_head ? "If the head shares the embedding, set tie_word_embeddings to true in config.json."
                : "Use the config.json of these weights, or a whole copy of them.");
}

void WeightReader::locate_tensors(const Shapes& wanted, const std::set<std::string>& transposed,
                                  const FileNaming& naming) {
  for (const FolderTensor& tensor : list_folder_tensors(*files_)) {
    const auto fault = [&](std::string_view problem) {
      return InputError("{}: tensor {} {}", tensor.file->path().string(), quote(tensor.stored.name), problem);
    };
    const std::string spelt = unwrap(tensor.stored.name);
    const std::optional<std::string> plain = naming.plain(spelt);
    const std::string name = name_in_memory(plain.value_or(spelt), naming.experts);
    const bool is_outside = naming.is_wrapped() && !plain;
    auto match = wanted.find(name);
    if (match == wanted.end()) match = wanted.find(naming.optional_prefix + name);
    const bool is_passed_on = is_outside || (match == wanted.end() && is_carried(name, naming));
    if (is_mxfp4(tensor) && (is_passed_on || naming.experts != ExpertFiles::interleaved))
      throw fault(fmt::format("is MXFP4, but not one of gpt-oss's experts. {}", kQuantizationAdvice));
    if (is_passed_on) {
      carried_.tensors.push_back({tensor.stored, {files_, tensor.file}, tensor.quantized});
      carried_.tensors.back().stored.name = spelt;
      continue;
    }
    if (match == wanted.end() && is_buffer(name)) continue;
    for (const Spelling& spelling : naming.spellings) {
      if (spelt.starts_with(spelling.body)) carried_.spelling = spelling;
    }
    if (match == wanted.end()) {
      throw fault(
          "is not part of the model that config.json describes. Use the config.json of these weights, which "
          "must be those of a causal language model.");
    }
    check_tensor(tensor, match->second, transposed.contains(match->first));
    const auto [earlier, is_new] = locations_.emplace(match->first, tensor);
    if (!is_new) {
      throw InputError("{}: tensors {} and {} name the same parameter. Keep one.",
                       tensor.file->path().string(), quote(earlier->second.stored.name),
                       quote(tensor.stored.name));
    }
  }
}

// Either name may stand for a tied matrix. If both are stored and differ, `transformers` unties them, so
// training them as one would be training another model.
void WeightReader::resolve_tie(const FileNaming& naming) {
  const auto stored_copy = locations_.extract(naming.tied_copy);
  if (stored_copy.empty()) return;
  const FolderTensor& copy = stored_copy.mapped();
  const auto [source, was_missing] = locations_.emplace(naming.tied_source, copy);
  if (was_missing) return;

  const int64_t elements = copy.stored.bytes / size_of(float_dtype_of(copy.stored.type).value());
  std::vector<float> of_copy, of_source;
  for (int64_t first = 0; first < elements; first += kChunkElements) {
    of_copy.resize(std::min(kChunkElements, elements - first));
    of_source.resize(of_copy.size());
    copy.read(first, of_copy);
    source->second.read(first, of_source);
    if (std::memcmp(of_copy.data(), of_source.data(), of_copy.size() * sizeof(float)) != 0) {
      throw InputError(
          "{}: config.json ties {} to {}, but their values differ. Set tie_word_embeddings to false there to "
          "train both.",
          copy.file->path().string(), quote(naming.tied_copy), quote(naming.tied_source));
    }
  }
}

DType WeightReader::stored_dtype() const {
  std::map<DType, int64_t> elements;
  DType commonest = DType::f32;
  for (const auto& [name, location] : locations_) {
    if (location.quantized) continue;
    const DType dtype = float_dtype_of(location.stored.type).value();
    elements[dtype] += location.stored.bytes / size_of(dtype);
    if (elements[dtype] > elements[commonest]) commonest = dtype;
  }
  return commonest;
}

void WeightReader::read(const Parameter& parameter, int64_t first, std::span<float> values) const {
  STRATA_CHECK(first >= 0 && first + std::ssize(values) <= parameter.elements());
  if (const auto parts = parts_.find(parameter.name); parts != parts_.end()) {
    const int64_t length = parameter.row_length();
    for (const StoredPart& part : parts->second) {
      const Range run =
          overlap({first, std::ssize(values)}, {part.rows.first * length, part.rows.count * length});
      if (!run.empty())
        read_part(part, length, run.first - part.rows.first * length,
                  values.subspan(run.first - first, run.count));
    }
    return;
  }
  const FolderTensor& location = locations_.at(parameter.name);
  if (!parameter.stored_transposed || is_turned(location, true)) return location.read(first, values);

  // The wanted rows are a band of the file's columns. Take it a block of the file's rows at a time.
  const int64_t rows = parameter.shape[0], columns = parameter.shape[1];
  STRATA_CHECK(first % columns == 0 && std::ssize(values) % columns == 0);
  const int64_t band_start = first / columns, band = std::ssize(values) / columns;
  constexpr int64_t kBlockRows = 32;
  std::vector<float> block(kBlockRows * band);
  for (int64_t top = 0; top < columns; top += kBlockRows) {
    const int64_t count = std::min(kBlockRows, columns - top);
    if (band == rows) {
      location.read(top * rows, std::span(block).first(count * band));
    } else {
      for (int64_t row = 0; row < count; ++row) {
        location.read((top + row) * rows + band_start, std::span(block).subspan(row * band, band));
      }
    }
    transpose(block.data(), band, count, band, values.data() + top, columns);
  }
}

void WeightReader::read_part(const StoredPart& part, int64_t row_length, int64_t first,
                             std::span<float> values) const {
  const FolderTensor& location = locations_.at(part.tensor);
  if (part.block.empty()) return location.read(part.first + first, values);
  const Range wanted = {first, std::ssize(values)};
  if (const std::optional<QuantizedRows> rows = quantized_rows(part, row_length)) {
    if (rows->step == 1) return location.read(rows->first * row_length + first, values);
    for (int64_t row = first / row_length; row * row_length < wanted.end(); ++row) {
      const Range run = overlap(wanted, {row * row_length, row_length});
      location.read((rows->first + row * rows->step) * row_length + run.first % row_length,
                    values.subspan(run.first - first, run.count));
    }
    return;
  }
  // A sample, such as that for a checkpoint's identity, is not worth a whole block.
  constexpr int64_t kElementsPerSeek = 4096;
  if (wanted.count * kElementsPerSeek <= part.block.count) {
    return part.for_each_element(wanted, row_length, [&](int64_t own, int64_t stored) {
      location.read(stored, values.subspan(own - first, 1));
    });
  }
  const std::scoped_lock lock(block_->mutex);
  if (block_->tensor != part.tensor || block_->elements != part.block) {
    block_->tensor.clear();  // in case the read fails
    block_->values.resize(part.block.count);
    location.read(part.block.first, block_->values);
    block_->tensor = part.tensor;
    block_->elements = part.block;
  }
  const float* block = block_->values.data();
  part.for_each_element(wanted, row_length, [&](int64_t own, int64_t stored) {
    values[own - first] = block[stored - part.block.first];
  });
}

// Nothing if the part is floats, or its rows are not rows of codes.
std::optional<WeightReader::QuantizedRows> WeightReader::quantized_rows(const StoredPart& part,
                                                                        int64_t row_length) const {
  const FolderTensor& location = locations_.at(part.tensor);
  if (!location.quantized || location.quantized->columns != row_length) return std::nullopt;
  if (part.block.empty()) return {{location.quantized.get(), part.rows, part.first / row_length}};
  if (!is_mxfp4(location)) return std::nullopt;
  // The part counts in an expert's floats, whose columns are the rows of its codes.
  const int64_t first = part.block.first / row_length + (part.first - part.block.first);
  return {{location.quantized.get(), part.rows, first, part.row_stride}};
}

std::optional<QuantizedMatrix> WeightReader::read_quantized(const Parameter& parameter, int matrix) const {
  STRATA_CHECK(matrix >= 0 && matrix < parameter.matrices);
  const Range wanted = part_of(parameter.shape[0], parameter.matrices, matrix);
  std::optional<QuantizedRows> found;
  if (const auto parts = parts_.find(parameter.name); parts != parts_.end()) {
    for (const StoredPart& part : parts->second) {
      if (overlap(part.rows, wanted) == wanted) found = quantized_rows(part, parameter.row_length());
    }
  } else if (const FolderTensor& location = locations_.at(parameter.name);
             location.quantized && parameter.file_shape.empty() &&
             is_turned(location, parameter.stored_transposed) == parameter.stored_transposed) {
    found = {location.quantized.get(), {0, parameter.shape[0]}};
  }
  if (!found || (is_nf4(found->tensor->format) && wanted.count != found->tensor->rows)) return std::nullopt;
  const int64_t first = found->first + (wanted.first - found->rows.first) * found->step;
  return found->tensor->read_matrix(first, found->step, wanted.count);
}

}  // namespace strata::models
