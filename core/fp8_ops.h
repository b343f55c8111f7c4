#pragma once

// The kernels of products in FP8, under the rules of core/ops.h. docs/fp8.md has the recipe.
//
// An FP8 matrix stands for its elements times its *inverse scale*: one fp32, at a multiple of 16 bytes. Its
// rows start at multiples of 16 bytes too, and both of its sizes are multiples of 16.

#include <cstdint>

#include "core/tensor.h"

namespace strata {

constexpr int64_t kFp8Multiple = 16;
constexpr float kLeastFp8Maximum = 1e-12F;

constexpr float largest_fp8(DType dtype) {
  return dtype == DType::e4m3 ? 448 : 57344;
}

float decode_fp8(uint8_t code, DType dtype);

namespace ops {

// maxima[i] = the largest finite magnitude in row i, or 0. In a pair with the norm or activation that writes
// x, or with their backward ops, it need not read x again.
struct RowMaxima {
  ConstTensor x;  // [rows, columns] bf16
  Tensor maxima;  // [rows] fp32
};

// y = x * scale, rounded to nearest, ties to even. A finite value saturates, and any other becomes NaN.
// The scale is largest_fp8 / max(the real rows' maxima, kLeastFp8Maximum), rounded down to a power of two.
struct Fp8Cast {
  ConstTensor x;  // [rows, columns] bf16
  DType to = DType::e4m3;
  int64_t real_rows = x.rows;  // later ones are padding, and become zeros
  ConstTensor maxima;          // [rows] fp32; empty: the inverse scale is given, and is only read
  Tensor inverse_scale;        // [1] fp32
  Tensor y;                    // [rows, columns], optional
  Tensor transposed;           // [columns, rows], optional
};

// y = a b^T + bias + addend. At most one factor is e5m2. A GPU's tensor cores keep fewer bits than fp32 in
// short runs of the sum.
struct Fp8Product {
  ConstTensor a, a_inverse_scale;  // [rows, depth]
  ConstTensor b, b_inverse_scale;  // [columns, depth]
  ConstTensor bias;                // [columns] bf16, optional beside a y of bf16
  ConstTensor addend;              // as y, optional; may be y
  Tensor y;                        // [rows, columns] bf16 or fp32
};

// sums (+)= the column sums of x: a bias's gradient, which is not taken in FP8.
struct SumColumns {
  ConstTensor x;  // [rows, columns]
  Tensor sums;    // [columns] fp32
  bool accumulate = false;
};

}  // namespace ops
}  // namespace strata
