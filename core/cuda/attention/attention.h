#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/cuda/plugin_loader.h"
#include "core/ops.h"

namespace strata::cuda {

// Where an attention op runs.
struct AttentionContext {
  cudaStream_t stream = nullptr;
  cublasHandle_t blas = nullptr;  // bound to `stream`, with host pointer mode
  std::span<std::byte> scratch;   // at least AttentionKernels::scratch_bytes
};

class FusedAttention;

// Runs attention on cuDNN where that is allowed, present and supports the op, and on the tiled version
// otherwise. One per device. Callers have made that device current; any thread may call.
class AttentionKernels {
 public:
  explicit AttentionKernels(CudaAttention choice);
  ~AttentionKernels();

  void launch(const ops::Attention& op, const AttentionContext& context);
  void launch(const ops::AttentionBackward& op, const AttentionContext& context);

  // As Device::scratch_bytes and Device::describe_attention.
  int64_t scratch_bytes(const ops::Attention& op);
  int64_t scratch_bytes(const ops::AttentionBackward& op);
  std::string describe(const ops::AttentionShape& shape, DType dtype);

 private:
  std::unique_ptr<FusedAttention> fused_;  // null: `why_not_fused_` says why
  std::string why_not_fused_;
};

}  // namespace strata::cuda
