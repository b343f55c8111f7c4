#pragma once

#include <memory>

#include "core/cpu/product.h"

namespace strata::cpu {

// Whether the processor multiplies bf16 itself, with AVX-512 BF16 or AMX.
bool has_native_bf16();

// oneDNN's bf16 products, compiled once for each shape. Used by one thread.
class NativeProducts {
 public:
  NativeProducts(int threads, bool enabled);
  ~NativeProducts();

  // Returns false, having changed nothing, unless the factors are bf16 and oneDNN has a fast kernel for them.
  bool multiply(const Product& product, const Workers& workers);

 private:
  struct Cache;

  int threads_;
  bool enabled_;
  std::unique_ptr<Cache> cache_;
};

}  // namespace strata::cpu
