#pragma once

// All that plans and programs know of a model. Sizes are those of one rank of a tensor-parallel group.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/range.h"
#include "core/unit_work.h"

namespace strata {

// How a group's working weights are stored. Its elements come in blocks, and no shard or chunk divides one.
struct Format {
  DType element = DType::f32;
  int64_t block = 1;  // divides 1,024

  bool operator==(const Format&) const = default;
};

// How a parameter group is stored and shared. The pipeline scheduler takes those that are summed over `data`,
// and either sharded over `data` or summed over `tensor` too.
struct GroupSpec {
  Axes sharded_over;                // along `data` only as far as the plan's ZeRO stage asks
  Axes summed_over;                 // the ranks whose gradients add up to the true one
  bool falls_out_of_input = false;  // its gradient comes from backward_input, and not from backward_weights
  bool frozen = false;              // it has weights, but no gradient and no optimizer state
  std::optional<Format> format;     // none: the plan's working dtype

  // Too small to be worth sharding, it is not worth offloading either.
  bool stays_whole() const { return !sharded_over.data; }
  GroupSpec frozen_if(bool is_frozen) const {
    return {sharded_over, summed_over, falls_out_of_input, is_frozen, format};
  }
  bool operator==(const GroupSpec&) const = default;
};

// Each rank of a tensor-parallel group has a part of a matrix. It has a whole norm, and a part of its
// gradient's sum.
constexpr GroupSpec kMatrices = {.sharded_over = {.data = true, .tensor = true},
                                 .summed_over = {.data = true}};
constexpr GroupSpec kNorms = {.summed_over = {.data = true, .tensor = true}, .falls_out_of_input = true};

struct GroupCost {
  int64_t elements = 0;  // padding included
  GroupSpec spec = kMatrices;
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
  int64_t cache_bytes = 0;            // in generation: what it remembers of a whole sequence
  int64_t output_columns = 0;         // the model's width, and those of any values that skip layers
  UnitWork collectives;               // those of its calls, for the verifier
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

  // Whether backward_weights has anything to do.
  bool has_weight_gradients(int unit) const {
    return std::ranges::any_of(units[unit].groups, [&](int group) {
      return !groups[group].spec.frozen && !groups[group].spec.falls_out_of_input;
    });
  }

  // The backward pass ends there.
  int first_trained_unit() const {
    const auto is_frozen = [&](int group) { return groups[group].spec.frozen; };
    int unit = 0;
    while (unit + 1 < std::ssize(units) && std::ranges::all_of(units[unit].groups, is_frozen)) ++unit;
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
