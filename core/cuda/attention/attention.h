#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>

#include "core/cuda/attention/fused.h"
#include "core/cuda/attention/tiled.h"
#include "core/cuda/attention/tiles.h"
#include "core/cuda/plugin_loader.h"
#include "core/ops.h"

namespace strata::cuda {

template <typename T>
concept AttentionOp = std::same_as<T, ops::Attention> || std::same_as<T, ops::AttentionBackward>;

// Runs attention on cuDNN where that is allowed, present and supports the op, and on the tiled version
// otherwise. One per device. Callers have made that device current; any thread may call.
class AttentionKernels {
 public:
  explicit AttentionKernels(CudaAttention choice);

  void launch(const AttentionOp auto& op, const LaunchContext& context) {
    if (op.q.empty()) return;
    if (!can_fuse(op) || !fused_->launch(op, context)) launch_tiled(op, context);
  }

  // As Device::scratch_bytes. cuDNN may still decline at launch, for instance an unaligned operand, so the
  // tiled version always has room.
  int64_t scratch_bytes(const AttentionOp auto& op) {
    ScratchSpace tiled;
    cut_buffers(op, tiled);
    return std::max(tiled.used_bytes(), can_fuse(op) ? fused_->scratch_bytes(op) : 0);
  }

  // As Device::describe_attention.
  std::string describe(const ops::AttentionShape& shape, DType dtype);

 private:
  bool can_fuse(const AttentionOp auto& op) {
    return fused_ && fused_->refusal(op.shape, op.q.dtype).empty();
  }

  std::unique_ptr<FusedAttention> fused_;  // null: `why_not_fused_` says why
  std::string why_not_fused_;
};

}  // namespace strata::cuda
