#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/error.h"
#include "core/tensor.h"

namespace strata::cuda {

class Blas;

// What sizes depend on, of one GPU.
struct Gpu {
  int ordinal = 0;
  int architecture = 0;  // 90 for sm_90
  int multiprocessors = 0;
};

// What an op is launched with. Launching allocates no device memory and waits for nothing.
struct LaunchContext {
  Gpu gpu;
  cudaStream_t stream;
  Blas& blas;
  std::span<std::byte> scratch;
};

// Cuts scratch into aligned pieces.
class ScratchSpace {
 public:
  static constexpr int64_t kAlignment = 256;

  // What a piece of `bytes` uses up at most, wherever the scratch starts.
  static constexpr int64_t cost(int64_t bytes) { return bytes == 0 ? 0 : bytes + kAlignment; }

  explicit ScratchSpace(std::span<std::byte> scratch) : rest_(scratch) {}

  std::span<std::byte> take_bytes(int64_t bytes) {
    if (bytes == 0) return {};
    const size_t padding = -reinterpret_cast<uintptr_t>(rest_.data()) % kAlignment;
    STRATA_CHECK(padding + bytes <= rest_.size());
    const std::span<std::byte> piece = rest_.subspan(padding, bytes);
    rest_ = rest_.subspan(padding + bytes);
    return piece;
  }

  Tensor take(DType dtype, int64_t rows, int64_t columns) {
    return Tensor::matrix(take_bytes(rows * columns * size_of(dtype)).data(), dtype, rows, columns);
  }

 private:
  std::span<std::byte> rest_;
};

}  // namespace strata::cuda
