#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/cuda/context.h"
#include "core/tensor.h"

namespace strata::cuda {

// d = scale * a b + c + bias, on row-major matrices, summed in fp32 and rounded once. a and b share a dtype.
// d, c and bias have that one too, or fp32.
struct Product {
  // Repeats the product, moving each operand on by its step in elements. c moves as d does.
  struct Batch {
    int64_t count = 1;
    int64_t a_step = 0;
    int64_t b_step = 0;
    int64_t d_step = 0;
  };

  ConstTensor a;  // [m, k], or [k, m] if transposed
  bool transpose_a = false;
  ConstTensor b;  // [k, n], or [n, k] if transposed
  bool transpose_b = false;
  ConstTensor c;     // [m, n], optional; may be d. Beside a d of bf16, the scale must be 1.
  ConstTensor bias;  // [n], optional
  Tensor d;          // [m, n]
  float scale = 1;
  Batch batch;

  // Of a and b in FP8, which may be of different kinds. Then only b is transposed, and all is aligned.
  ConstTensor a_inverse_scale, b_inverse_scale;
};

// Matrix products on cuBLASLt, for one stream. The algorithm follows from shapes, alignment and the size of
// the workspace, never from a timing, so results repeat bit for bit.
class Blas {
 public:
  // What NVIDIA advises. Less works, none included, but may be slower.
  static int64_t workspace_bytes(const Gpu& gpu) { return int64_t{gpu.architecture >= 90 ? 32 : 4} << 20; }

  explicit Blas(cudaStream_t stream);
  ~Blas();

  // `workspace` is 256-byte aligned device memory.
  void multiply(const Product& product, std::span<std::byte> workspace);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace strata::cuda
