#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"

namespace strata {

// What an optimizer keeps beside the working weights. It is all that plans, programs and checkpoints know of
// it.
struct OptimizerState {
  // One element for each of a trained group's.
  struct Tensor {
    std::string name;  // its kind in a checkpoint
    DType dtype = DType::f32;
  };

  std::vector<Tensor> tensors;
  bool has_fp32_master = true;  // or it updates the working weights, in whatever dtype they have

  DType master_dtype(DType working) const { return has_fp32_master ? DType::f32 : working; }

  // For each trained element: in a checkpoint, and in memory beside the working weights.
  int64_t saved_bytes(DType working) const {
    int64_t bytes = size_of(master_dtype(working));
    for (const Tensor& tensor : tensors) bytes += size_of(tensor.dtype);
    return bytes;
  }
  int64_t bytes(DType working) const {
    return saved_bytes(working) - (master_dtype(working) == working ? size_of(working) : 0);
  }
};

}  // namespace strata
