#include "models/files/carried.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/hash.h"
#include "core/json.h"

namespace strata::models {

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
