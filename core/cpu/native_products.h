#pragma once

#include <memory>

#include "core/cpu/product.h"

namespace strata::cpu {

// oneDNN's bf16 products, which use AMX, compiled once for each shape. Used by one thread.
class NativeProducts {
 public:
  NativeProducts();
  ~NativeProducts();

  bool has_started() const { return cache_ != nullptr; }

  // Returns false, having changed nothing, if the product is not for oneDNN or it has no fast kernel.
  bool multiply(const Product& product, const Workers& workers);

 private:
  struct Cache;

  std::unique_ptr<Cache> cache_;
};

}  // namespace strata::cpu
