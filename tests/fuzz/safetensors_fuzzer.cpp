// Any bytes are refused with an InputError, or hold tensors that follow one another to the end of the file.

#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "models/files/safetensors.h"
#include "tests/namespaces.h"

namespace strata {
namespace {

void fuzz(const File& file) {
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
