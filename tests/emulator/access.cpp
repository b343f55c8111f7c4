#include "tests/emulator/access.h"

#include <fmt/core.h>

namespace strata::emulator {
namespace {

// Whether a row of `access` meets [begin, end), which is counted from its first byte.
bool meets(const Access& access, int64_t begin, int64_t end) {
  const int64_t row = begin < access.row_bytes ? 0 : (begin - access.row_bytes) / access.stride_bytes + 1;
  return row < access.rows && row * access.stride_bytes < end;
}

}  // namespace

Access Access::matrix(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes, bool writes) {
  Access access{reinterpret_cast<uintptr_t>(data), rows, row_bytes, stride_bytes, writes};
  if (rows == 1 || (rows > 1 && stride_bytes >= 0 && stride_bytes <= row_bytes)) {
    access.stride_bytes = access.row_bytes = access.extent_bytes();
    access.rows = 1;
  }
  return access;
}

bool overlap(const Access& a, const Access& b) {
  if (a.empty() || b.empty()) return false;
  if (a.rows > b.rows) return overlap(b, a);
  const auto offset = static_cast<int64_t>(a.address - b.address);
  if (offset >= b.extent_bytes() || -offset >= a.extent_bytes()) return false;
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t begin = offset + row * a.stride_bytes;
    if (meets(b, begin, begin + a.row_bytes)) return true;
  }
  return false;
}

std::string describe(const Access& access) {
  if (access.rows == 1) return fmt::format("{} bytes at {:#x}", access.row_bytes, access.address);
  return fmt::format("{} rows of {} bytes, {} apart, at {:#x}", access.rows, access.row_bytes,
                     access.stride_bytes, access.address);
}

}  // namespace strata::emulator
