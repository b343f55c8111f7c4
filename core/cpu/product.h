#pragma once

#include <cstdint>
#include <span>

#include "core/cpu/dequantize.h"
#include "core/cpu/workers.h"
#include "core/tensor.h"

namespace strata::cpu {

// A matrix whose rows may be gathered: row i is then the one that is stored as picks[i].
struct Factor {
  ConstTensor stored;  // with the shape of the gathered matrix
  const int32_t* picks = nullptr;

  Factor() = default;
  template <typename Byte>
  Factor(const TensorView<Byte>& matrix, const int32_t* picks = nullptr) : stored(matrix), picks(picks) {}

  int64_t rows() const { return stored.rows; }
  int64_t columns() const { return stored.columns; }
  int64_t stored_row(int64_t i) const { return picks != nullptr ? picks[i] : i; }

  template <typename T>
  const T* row(int64_t i) const {
    return stored.as<T>() + stored_row(i) * stored.stride;
  }

  Factor part(Range down, Range across) const {
    const ConstTensor some = stored.slice_rows(picks != nullptr ? 0 : down.first, down.count);
    return {some.slice_columns(across), picks != nullptr ? picks + down.first : nullptr};
  }
};

// c = scale * a b + bias + addend, summed in fp32 and rounded once. At most one factor is transposed.
struct Product {
  Factor a;  // [rows, depth], or stored as [depth, rows]
  bool a_transposed = false;
  Factor b;  // [depth, columns], or stored as [columns, depth] and then not gathered
  bool b_transposed = false;
  ConstTensor bias;    // [columns], optional, of c's dtype
  ConstTensor addend;  // [rows, columns], optional, of c's dtype; may be c
  Tensor c;            // [rows, columns]
  float scale = 1;
  QuantizedBlock quantized_b;  // optional: stands for the data of b, as that is stored

  // For one of many small products, such as an expert's. It fetches more ahead, which costs others about 1%.
  bool is_cold = false;
  std::span<const std::byte> upcoming;  // if so: what the thread will read next

  int64_t depth() const { return a_transposed ? a.rows() : a.columns(); }
};

// A row of c depends on no other row of a, nor on the thread count.
void multiply(const Product& product, const Workers& workers);

int64_t product_scratch_bytes(DType result, int threads);

}  // namespace strata::cpu
