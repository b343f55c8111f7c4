#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>

#include "core/cuda/attention/cudnn.h"
#include "core/cuda/context.h"
#include "core/cuda/plugin_loader.h"
#include "core/ops.h"

namespace strata::cuda {

template <typename T>
concept AttentionOp = std::same_as<T, ops::Attention> || std::same_as<T, ops::AttentionBackward>;

// Gives each op to the first attention that is allowed and takes it: cuDNN's, Strata's fused one, or the
// tiled one. All write the same log-sum-exp, so any backward may follow any forward. One per device. Callers
// have made that device current; any thread may call.
class AttentionKernels {
 public:
  AttentionKernels(const Gpu& gpu, const CudaOptions& options);

  template <AttentionOp EachOp>
  void launch(const EachOp& op, const LaunchContext& context);

  // As the Device's functions of these names.
  template <AttentionOp EachOp>
  int64_t scratch_bytes(const EachOp& op);
  template <AttentionOp EachOp>
  std::string prepare(const EachOp& op);
  std::string describe(const ops::AttentionShape& shape, DType dtype);

 private:
  bool can_fuse(const cudnn::Problem& problem) const;

  Gpu gpu_;
  CudaAttention choice_;
  std::optional<cudnn::Attention> cudnn_;
  std::string why_no_cudnn_;  // if it was allowed
};

}  // namespace strata::cuda
