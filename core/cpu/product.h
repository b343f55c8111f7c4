#pragma once

#include <cstdint>

#include "core/cpu/workers.h"
#include "core/tensor.h"

namespace strata::cpu {

// c = scale * a b + bias + addend, summed in fp32 and rounded once. At most one factor is transposed.
struct Product {
  ConstTensor a;  // [rows, depth], or stored as [depth, rows]
  bool a_transposed = false;
  ConstTensor b;  // [depth, columns], or stored as [columns, depth]
  bool b_transposed = false;
  ConstTensor bias;    // [columns], optional, of c's dtype
  ConstTensor addend;  // [rows, columns], optional, of c's dtype; may be c
  Tensor c;            // [rows, columns]
  float scale = 1;

  int64_t depth() const { return a_transposed ? a.rows : a.columns; }
};

// A row of c depends on no other row of a, nor on the thread count.
void multiply(const Product& product, const Workers& workers);

int64_t product_scratch_bytes(DType result, int threads);

}  // namespace strata::cpu
