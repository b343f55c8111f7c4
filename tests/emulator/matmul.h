#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace strata::emulator {

// Element (i, j) lies i * row_step + j * column_step elements after `data`.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t row_step = 0;
  int64_t column_step = 0;
};

// d = alpha * a b + beta * c + bias, summed in fp32 and rounded once.
struct Matmul {
  int64_t m = 0, n = 0, k = 0;
  float alpha = 1, beta = 0;
  Matrix a;                      // [m, k]
  Matrix b;                      // [k, n]
  Matrix c;                      // [m, n]; not read if beta is 0
  Matrix bias;                   // [m, n], optional
  Matrix d;                      // [m, n]
  bool rounds_before_c = false;  // the product is then rounded twice
};

// If `edge` is not 0, only that many rows and columns at each end of d are computed.
void multiply(const Matmul& product, int64_t edge);

}  // namespace strata::emulator
