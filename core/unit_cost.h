#pragma once

// All that plans and programs know of a model. Sizes are those of one rank of a tensor-parallel group.

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/range.h"

namespace strata {

enum class GroupKind : uint8_t {
  // Each rank of a tensor-parallel group has a part. The gradient comes from backward_weights.
  matrices,
  // Small, and whole on every rank. The gradient falls out of backward_input, and is each rank's part of a
  // sum.
  norms,
};

struct GroupCost {
  int64_t elements = 0;  // padding included
  GroupKind kind = GroupKind::matrices;
  bool frozen = false;  // it has weights, but no gradient and no optimizer state
};

// One unit at one micro-batch size.
struct UnitCost {
  std::string name;
  std::vector<int> groups;            // the parameter groups it binds, in order
  int64_t output_bytes = 0;           // and of the output's gradient
  int64_t kept_bytes = 0;             // from forward to backward, and costly to compute again
  int64_t cheap_bytes = 0;            // from forward to backward, and restored by selective recomputation
  int64_t pending_bytes = 0;          // from the input's gradient to the weights' gradients
  int64_t workspace_bytes = 0;        // within one call
  double flops_per_token = 0;         // forward; causal attention counts half
  bool fuses_backward = false;        // its forward pass goes on to both gradients
  double frozen_flops_per_token = 0;  // those of products with frozen matrices
  int64_t cache_bytes = 0;            // in generation: the keys and values of a whole sequence
};

// Where those of the rising `tokens` that are among `ids` lie in that list.
inline Range places_of(Range ids, const std::vector<int32_t>& tokens) {
  const auto first = std::ranges::lower_bound(tokens, ids.first);
  return {first - tokens.begin(), std::ranges::lower_bound(tokens, ids.end()) - first};
}

struct ModelCost {
  std::vector<UnitCost> units;  // each feeds the next, and the last gives the loss
  std::vector<GroupCost> groups;
  int64_t constant_bytes = 0;  // tables that are not trained, such as RoPE's
  int64_t logit_bytes = 0;     // one token's fp32 logits

  // The group that the first and the last unit share, or -1. Its slab starts with this rank's part_of the
  // rows of a [vocabulary_size, width] matrix. Where only some rows of a frozen matrix are trained, it is the
  // group of those, and has only the rows of `tied_tokens`, which rise.
  int tied_group = -1;
  std::vector<int32_t> tied_tokens;
  int64_t vocabulary_size = 0;
  int64_t width = 0;

  bool trains(int unit, GroupKind kind) const {
    return std::any_of(units[unit].groups.begin(), units[unit].groups.end(),
                       [&](int group) { return groups[group].kind == kind && !groups[group].frozen; });
  }

  // The backward pass ends there.
  int first_trained_unit() const {
    int unit = 0;
    while (unit + 1 < std::ssize(units) && !trains(unit, GroupKind::matrices) &&
           !trains(unit, GroupKind::norms))
      ++unit;
    return unit;
  }

  double training_flops_per_token() const {
    double flops = 0;
    for (int unit = 0, first = first_trained_unit(); unit < std::ssize(units); ++unit) {
      const UnitCost& cost = units[unit];
      flops += unit < first ? cost.flops_per_token : 3 * cost.flops_per_token - cost.frozen_flops_per_token;
    }
    return flops;
  }
};

}  // namespace strata
