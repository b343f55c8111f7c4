#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/range.h"

namespace strata {

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

// A row-major matrix in memory that someone else owns, on the host or a device. A vector is one row.
// A default-constructed view is empty, and stands for an optional operand that is left out.
template <typename Byte>
struct TensorView {
  Byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // elements from the start of one row to the start of the next

  static TensorView matrix(Byte* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns};
  }
  static TensorView vector(Byte* data, DType dtype, int64_t count) { return matrix(data, dtype, 1, count); }

  bool empty() const { return rows == 0 || columns == 0; }
  bool contiguous() const { return rows <= 1 || stride == columns; }
  int64_t elements() const { return rows * columns; }

  // From the first element to the last, the gaps between rows included.
  int64_t extent_bytes() const { return empty() ? 0 : bytes_for(dtype, (rows - 1) * stride + columns); }

  TensorView slice_rows(int64_t first, int64_t count) const {
    return {data + first * stride * size_of(dtype), dtype, count, columns, stride};
  }
  TensorView slice_columns(int64_t first, int64_t count) const {
    return {data + bytes_for(dtype, first), dtype, rows, count, stride};
  }
  TensorView slice_columns(Range range) const { return slice_columns(range.first, range.count); }

  template <typename T>
  auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data);
  }

  template <typename To, typename = std::enable_if_t<std::is_same_v<To, const Byte>>>
  operator TensorView<To>() const {
    return {data, dtype, rows, columns, stride};
  }
};

using Tensor = TensorView<std::byte>;
using ConstTensor = TensorView<const std::byte>;

}  // namespace strata
