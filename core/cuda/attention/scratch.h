#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/cuda/context.h"

namespace strata::cuda {

// Cuts matrices from scratch memory. Given none it only adds up their sizes, so one function does both.
class ScratchCutter {
 public:
  ScratchCutter() = default;
  explicit ScratchCutter(std::span<std::byte> scratch) : space_(scratch) {}

  Tensor take(DType dtype, int64_t rows, int64_t columns) {
    used_bytes_ += ScratchSpace::cost(rows * columns * size_of(dtype));
    return space_ ? space_->take(dtype, rows, columns) : Tensor::matrix(nullptr, dtype, rows, columns);
  }

  int64_t used_bytes() const { return used_bytes_; }

 private:
  std::optional<ScratchSpace> space_;
  int64_t used_bytes_ = 0;
};

}  // namespace strata::cuda
