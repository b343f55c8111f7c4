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
  bool fuses_products = true;       // as in CudaOptions
  bool has_hopper_kernels = false;  // it is sm_90, and the build has core/cuda/hopper
  bool uses_wgmma = false;          // in attention and in the grouped products
};

// What an op is launched with. Launching allocates no device memory and waits for nothing.
struct LaunchContext {
  Gpu gpu;
  cudaStream_t stream;
  Blas& blas;
  std::span<std::byte> scratch;
};

// Cuts scratch into aligned pieces. Given none it only adds up their sizes, so one function can do both.
class ScratchSpace {
 public:
  static constexpr int64_t kAlignment = 256;

  // What a piece of `bytes` uses up at most, wherever the scratch starts.
  static constexpr int64_t cost(int64_t bytes) { return bytes == 0 ? 0 : bytes + kAlignment; }

  ScratchSpace() : only_counts_(true) {}
  explicit ScratchSpace(std::span<std::byte> scratch) : rest_(scratch) {}

  std::span<std::byte> take_bytes(int64_t bytes) {
    used_bytes_ += cost(bytes);
    if (bytes == 0 || only_counts_) return {};
    const size_t padding = -reinterpret_cast<uintptr_t>(rest_.data()) % kAlignment;
    STRATA_CHECK(padding + bytes <= rest_.size());
    const std::span<std::byte> piece = rest_.subspan(padding, bytes);
    rest_ = rest_.subspan(padding + bytes);
    return piece;
  }

  Tensor take(DType dtype, int64_t rows, int64_t columns) {
    return Tensor::matrix(take_bytes(rows * columns * size_of(dtype)).data(), dtype, rows, columns);
  }

  int64_t used_bytes() const { return used_bytes_; }

 private:
  std::span<std::byte> rest_;
  bool only_counts_ = false;
  int64_t used_bytes_ = 0;
};

}  // namespace strata::cuda
