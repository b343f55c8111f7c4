#include "models/files/carried.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/hash.h"
#include "core/json.h"
#include "models/files/quantized_tensor.h"

namespace strata::models {

void CarriedTensor::read_at(int64_t offset, void* into, int64_t bytes) const {
  if (!quantized) return file->read_at(stored.offset + offset, into, bytes);
  const DType dtype = float_dtype_of(stored.type).value();
  STRATA_CHECK(offset % size_of(dtype) == 0 && bytes % size_of(dtype) == 0);
  std::vector<float> values(bytes / size_of(dtype));
  quantized->decode(offset / size_of(dtype), values);
  encode_floats(values.data(), dtype, std::ssize(values), into);
}

int64_t Carried::bytes() const {
  int64_t sum = 0;
  for (const CarriedTensor& tensor : tensors) sum += tensor.stored.bytes;
  return sum;
}

// Checkpoints record it, so it must stay as it is.
std::string Carried::digest() const {
  constexpr int64_t kBlockBytes = int64_t{1} << 20;
  std::vector<std::string> each;
  std::string block;
  for (const CarriedTensor& tensor : tensors) {
    const StoredTensor& stored = tensor.stored;
    std::string pieces = fmt::format("{} {} {}", stored.name, stored.type, fmt::join(stored.shape, ","));
    for (int64_t done = 0; done < stored.bytes; done += kBlockBytes) {
      block.resize(std::min(kBlockBytes, stored.bytes - done));
      tensor.read_at(done, block.data(), std::ssize(block));
      pieces += strata::digest(block);
    }
    each.push_back(strata::digest(pieces));
  }
  std::ranges::sort(each);
  return each.empty() ? "" : strata::digest(fmt::format("{}", fmt::join(each, "")));
}

std::vector<CarriedTensor> open_carried_tensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const File>(File::open(path));
  std::vector<CarriedTensor> tensors;
  for (StoredTensor& stored : read_safetensors_header(*file)) tensors.push_back({std::move(stored), file});
  return tensors;
}

std::map<std::string, std::string> read_processor_files(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* name : kProcessorFileNames) {
    if (is_present(folder / name)) files[name] = read_file(folder / name, Json::kMaxFileBytes);
  }
  return files;
}

}  // namespace strata::models
