#include "models/files/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "core/error.h"
#include "core/json.h"
#include "core/tensor.h"
#include "core/text.h"

namespace strata::models {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr size_t kMaxDimensions = 16;

// 0 for a type that is unknown here. Such a tensor is refused only if the model needs it.
int64_t element_bytes(std::string_view type) {
  constexpr std::pair<std::string_view, int64_t> kSizes[] = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},     {"I32", 4},
      {"F32", 4},  {"U64", 8}, {"I64", 8}, {"F64", 8}};
  for (const auto& [name, bytes] : kSizes) {
    if (name == type) return bytes;
  }
  return 0;
}

// Says what a file that is not safetensors really is, where its first bytes tell.
[[noreturn]] void refuse_start(const File& file, std::string_view start, uint64_t header_bytes) {
  const std::string path = file.path().string();
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
                     path);
  }
  if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02\x8a")) {
    throw InputError("{}: this is a pickled PyTorch file. Convert it with `save_pretrained`.", path);
  }
  if (start.size() <= kLengthBytes) {
    throw InputError("{}: the file is truncated: it has only {} bytes. Download or copy it again.", path,
                     start.size());
  }
  if (start[kLengthBytes] != '{') {
    throw InputError("{}: this is not a safetensors file: no header follows its first 8 bytes.", path);
  }
  if (header_bytes > kMaxSafetensorsHeaderBytes) {
    throw InputError("{}: the header claims {} bytes, and the limit is {}. The file is probably damaged.",
                     path, header_bytes, format_bytes(kMaxSafetensorsHeaderBytes));
  }
  throw InputError(
      "{}: the file is truncated: its header alone needs {} bytes, and it has {}. Download or copy it again.",
      path, kLengthBytes + header_bytes, file.size());
}

std::string read_header_text(const File& file) {
  const std::string start = file.read_at(0, std::min<int64_t>(file.size(), 32));
  uint64_t length = 0;
  std::memcpy(&length, start.data(), std::min(start.size(), sizeof length));
  if (start.size() <= kLengthBytes || length > kMaxSafetensorsHeaderBytes ||
      static_cast<int64_t>(length) > file.size() - kLengthBytes) {
    refuse_start(file, start, length);
  }
  return file.read_at(kLengthBytes, static_cast<int64_t>(length));
}

// A short array of whole numbers, none negative.
std::optional<std::vector<int64_t>> read_counts(const Json* value) {
  if (!value || !value->array() || value->array()->size() > kMaxDimensions) return std::nullopt;
  std::vector<int64_t> counts;
  for (const Json& item : *value->array()) {
    if (!item.integer() || *item.integer() < 0) return std::nullopt;
    counts.push_back(*item.integer());
  }
  return counts;
}

// The offset it returns counts from the start of the data.
StoredTensor read_entry(const std::string& path, const std::string& name, const Json& entry) {
  const auto fault = [&](const std::string& text) {
    return InputError("{}: tensor {} {}. The file is damaged.", path, quote(name), text);
  };
  const Json* type = entry.find("dtype");
  if (!type || !type->string()) throw fault("has no dtype");
  const auto shape = read_counts(entry.find("shape"));
  if (!shape) throw fault(fmt::format("needs a shape of at most {} whole numbers", kMaxDimensions));
  const auto ends = read_counts(entry.find("data_offsets"));
  if (!ends || ends->size() != 2 || (*ends)[0] > (*ends)[1]) {
    throw fault("needs data_offsets of two whole numbers in rising order");
  }
  StoredTensor tensor{name, *type->string(), *shape, (*ends)[0], (*ends)[1] - (*ends)[0]};

  int64_t needed = element_bytes(tensor.type);
  if (needed == 0) return tensor;
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(needed, extent, &needed)) {
      throw fault(fmt::format("has shape {}, whose size overflows 64 bits", format_shape(tensor.shape)));
    }
  }
  if (needed != tensor.bytes) {
    throw fault(fmt::format("is {} {}, which takes {} bytes, but its data_offsets span {}", tensor.type,
                            format_shape(tensor.shape), needed, tensor.bytes));
  }
  return tensor;
}

void check_coverage(const std::string& path, const std::vector<StoredTensor>& tensors, int64_t data_bytes) {
  int64_t end = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].offset < end) {
      throw InputError("{}: tensors {} and {} overlap. The file is damaged.", path,
                       quote(tensors[i - 1].name), quote(tensors[i].name));
    }
    if (tensors[i].offset > end) {
      throw InputError("{}: {} bytes before tensor {} belong to no tensor. The file is damaged.", path,
                       tensors[i].offset - end, quote(tensors[i].name));
    }
    end += tensors[i].bytes;
  }
  if (end > data_bytes) {
    throw InputError(
        "{}: the file is truncated: its tensors need {} bytes, and it has {}. Download or copy it again.",
        path, end, data_bytes);
  }
  if (end < data_bytes) {
    throw InputError("{}: {} bytes follow the last tensor. The file is damaged.", path, data_bytes - end);
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const File& file) {
  const std::string path = file.path().string();
  const std::string text = read_header_text(file);
  const Json header = Json::parse(text, path + ": header");
  if (!header.object()) throw InputError("{}: the header is not a JSON object. The file is damaged.", path);

  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : *header.object()) {
    if (name != "__metadata__") tensors.push_back(read_entry(path, name, entry));
  }
  std::sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.offset, a.bytes, a.name) < std::tie(b.offset, b.bytes, b.name);
  });
  const int64_t data_start = kLengthBytes + std::ssize(text);
  check_coverage(path, tensors, file.size() - data_start);
  for (StoredTensor& tensor : tensors) tensor.offset += data_start;
  return tensors;
}

std::string make_safetensors_header(const std::vector<StoredTensor>& tensors) {
  Json::Object entries{{"__metadata__", Json::Object{{"format", "pt"}}}};
  int64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    entries.emplace_back(tensor.name,
                         Json::Object{{"dtype", tensor.type},
                                      {"shape", Json::Array(tensor.shape.begin(), tensor.shape.end())},
                                      {"data_offsets", Json::Array{end, end + tensor.bytes}}});
    end += tensor.bytes;
  }
  std::string text = Json(std::move(entries)).dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');  // readers map the data, so align it
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

std::optional<DType> float_dtype_of(std::string_view type) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    if (type == safetensors_type_of(dtype)) return dtype;
  }
  return std::nullopt;
}

std::string safetensors_type_of(DType dtype) {
  STRATA_CHECK(dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16);
  return dtype == DType::f32 ? "F32" : dtype == DType::bf16 ? "BF16" : "F16";
}

std::string format_shape(const std::vector<int64_t>& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace strata::models
