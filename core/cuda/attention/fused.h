#pragma once

#include <cstdint>
#include <string>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// cuDNN's fused attention. It lives in a module of its own, so that the plug-in loads without cuDNN.
// Its statistics equal the tiled version's, so either backward may follow either forward.
class FusedAttention {
 public:
  virtual ~FusedAttention() = default;

  // "cuDNN 9.19.0"
  virtual std::string name() const = 0;

  // Why attention of this shape cannot run here; empty if it can.
  virtual std::string refusal(const ops::AttentionShape& shape, DType dtype) = 0;

  virtual int64_t scratch_bytes(const ops::Attention& op) = 0;
  virtual int64_t scratch_bytes(const ops::AttentionBackward& op) = 0;

  // False, with nothing queued, if cuDNN cannot take these operands.
  virtual bool launch(const ops::Attention& op, const LaunchContext& context) = 0;
  virtual bool launch(const ops::AttentionBackward& op, const LaunchContext& context) = 0;
};

// The module lies beside the plug-in. Its entry point returns a new object for the current GPU, or throws.
constexpr const char* kFusedAttentionModule = "libstrata_cudnn.so";
constexpr const char* kFusedAttentionEntry = "strata_open_fused_attention_v1";
using OpenFusedAttention = FusedAttention* (*)();

}  // namespace strata::cuda
