// Any bytes are refused with an InputError, or hold tensors that follow one another to the end of the file.
// Those that are quantized are refused too, or decode to the same finite weights in both ways.

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>

#include "core/error.h"
#include "models/files/folder_tensors.h"
#include "tests/namespaces.h"

namespace strata {
namespace {

void decode_quantized(const std::vector<WeightFile>& files) {
  for (const FolderTensor& tensor : list_folder_tensors(files)) {
    if (!tensor.quantized) continue;
    std::vector<float> direct(tensor.quantized->rows * tensor.quantized->columns), of_record(direct.size());
    tensor.read(0, direct);
    tensor.quantized->read_matrix(0, 1, tensor.quantized->rows).decode(0, of_record);
    STRATA_CHECK(direct == of_record);
    for (const float weight : direct) STRATA_CHECK(std::isfinite(weight));
  }
}

void fuzz(File file) {
  std::vector<StoredTensor> tensors;
  try {
    tensors = read_safetensors_header(file);
  } catch (const InputError&) {
    return;
  }
  int64_t end = tensors.empty() ? file.size() : tensors.front().offset;
  for (const StoredTensor& tensor : tensors) {
    STRATA_CHECK(tensor.offset == end && tensor.offset > 0 && tensor.bytes >= 0);
    end += tensor.bytes;
    const std::optional<DType> dtype = float_dtype_of(tensor.type);
    auto bytes = static_cast<double>(dtype ? size_of(*dtype) : 0);
    for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
    STRATA_CHECK(!dtype || bytes == static_cast<double>(tensor.bytes));
  }
  STRATA_CHECK(end == file.size());
  std::vector<WeightFile> files;
  files.push_back({std::move(file), std::move(tensors)});
  try {
    decode_quantized(files);
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace strata

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const int descriptor = ::memfd_create("input", 0);
  STRATA_CHECK(::write(descriptor, data, size) == static_cast<ssize_t>(size));
  strata::fuzz(strata::File::open(fmt::format("/proc/self/fd/{}", descriptor)));
  ::close(descriptor);
  return 0;
}
