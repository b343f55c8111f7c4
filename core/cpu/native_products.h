#pragma once

#include <memory>

#include "core/cpu/product.h"

namespace strata::cpu {

// Whether the processor multiplies bf16 itself, with AVX-512 BF16 or AMX.
bool has_native_bf16();

// Which bf16 products go to oneDNN. Small ones gain little, and would bring in OpenMP's barriers.
enum class NativeUse : uint8_t { none, large, all };

// oneDNN's bf16 products, compiled once for each shape. Used by one thread.
class NativeProducts {
 public:
  NativeProducts(int threads, NativeUse use);
  ~NativeProducts();

  bool has_started() const { return cache_ != nullptr; }

  // Returns false, having changed nothing, if the product is not for oneDNN or it has no fast kernel.
  bool multiply(const Product& product, const Workers& workers);

 private:
  struct Cache;

  int threads_;
  NativeUse use_;
  std::unique_ptr<Cache> cache_;
};

}  // namespace strata::cpu
