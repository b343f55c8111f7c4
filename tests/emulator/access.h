#pragma once

#include <cstdint>
#include <string>

namespace strata::emulator {

// Memory that an operation touches: `rows` runs of `row_bytes`, which start `stride_bytes` apart.
struct Access {
  uintptr_t address = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int64_t stride_bytes = 0;
  bool writes = false;  // and perhaps reads

  // Rows that leave no gap between them become one row.
  static Access matrix(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes, bool writes);
  static Access reading(const void* data, int64_t bytes) { return matrix(data, 1, bytes, bytes, false); }
  static Access writing(const void* data, int64_t bytes) { return matrix(data, 1, bytes, bytes, true); }

  bool empty() const { return rows == 0 || row_bytes == 0; }
  int64_t extent_bytes() const { return empty() ? 0 : (rows - 1) * stride_bytes + row_bytes; }

  bool contains(uintptr_t first, uint64_t bytes) const {
    uint64_t offset = first - address;
    if (offset >= static_cast<uint64_t>((rows - 1) * stride_bytes + row_bytes)) return false;
    if (rows > 1) offset %= static_cast<uint64_t>(stride_bytes);
    return offset + bytes <= static_cast<uint64_t>(row_bytes);
  }
};

// Whether they share a byte. Two column slices of one matrix do not.
bool overlap(const Access& a, const Access& b);

std::string describe(const Access& access);

}  // namespace strata::emulator
