#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/cuda/context.h"
#include "core/cuda/plugin_loader.h"
#include "core/ops.h"

namespace strata::cuda {

class FusedAttention;

// Runs attention on cuDNN where that is allowed, present and supports the op, and on the tiled version
// otherwise. One per device. Callers have made that device current; any thread may call.
class AttentionKernels {
 public:
  explicit AttentionKernels(CudaAttention choice);
  ~AttentionKernels();

  void launch(const ops::Attention& op, const LaunchContext& context);
  void launch(const ops::AttentionBackward& op, const LaunchContext& context);

  // As Device::scratch_bytes and Device::describe_attention.
  int64_t scratch_bytes(const ops::Attention& op);
  int64_t scratch_bytes(const ops::AttentionBackward& op);
  std::string describe(const ops::AttentionShape& shape, DType dtype);

 private:
  std::unique_ptr<FusedAttention> fused_;  // null: `why_not_fused_` says why
  std::string why_not_fused_;
};

}  // namespace strata::cuda
