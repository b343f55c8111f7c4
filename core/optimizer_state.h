#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/unit_cost.h"

namespace strata {

// What an optimizer keeps beside the working weights. It is all that plans, programs and checkpoints know of
// it.
struct OptimizerState {
  // One element for each of a trained group's.
  struct Tensor {
    std::string name;          // its kind in a checkpoint
    DType dtype = DType::f32;  // which may come in blocks with scales

    // Blocks would save next to nothing in the small groups, such as the norms.
    DType dtype_in(const GroupSpec& group) const {
      return has_scales(dtype) && group.stays_whole() ? DType::f32 : dtype;
    }
  };

  std::vector<Tensor> tensors;
  bool has_fp32_master = true;  // or it updates the working weights, in whatever dtype they have

  DType master_dtype(DType working) const { return has_fp32_master ? DType::f32 : working; }

  // No shard or chunk may divide a run of so many of the group's elements.
  int64_t block_in(const GroupSpec& group) const {
    int64_t block = 1;
    for (const Tensor& tensor : tensors) block = std::lcm(block, block_elements(tensor.dtype_in(group)));
    return group.frozen ? 1 : block;
  }

  // For each trained element: in a checkpoint, and in memory beside the working weights.
  double saved_bytes(DType working, const GroupSpec& group = kMatrices) const {
    double bytes = mean_size_of(master_dtype(working));
    for (const Tensor& tensor : tensors) bytes += mean_size_of(tensor.dtype_in(group));
    return bytes;
  }
  double bytes(DType working, const GroupSpec& group = kMatrices) const {
    return saved_bytes(working, group) - (master_dtype(working) == working ? mean_size_of(working) : 0);
  }
};

// AdamW's, for a value of optimizer.state: f32, bf16, or dynamic8 for int8.
inline OptimizerState adamw_state(DType moments) {
  return {{{"first_moment", moments},
           {"second_moment", moments == DType::dynamic8 ? DType::unsigned_dynamic8 : moments}},
          moments != DType::bf16};
}

}  // namespace strata
