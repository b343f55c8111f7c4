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

  // Of experts, which expert-parallel replicas divide: the one of UnitCost::pieces that needs the group.
  int piece = -1;

  // Its gradient is how many tokens each expert got. That is no part of the norm, and its update needs no
  // optimizer: see ops::Balance.
  bool counts_tokens = false;

  // Its slab is the records of core/quantized.h, and its elements are only words of those.
  bool is_quantized() const { return format && format->element == DType::i32; }
  GroupSpec quantized() const {
    GroupSpec spec = frozen_if(true);
    spec.format = Format{DType::i32};
    return spec;
  }

  bool holds_experts() const { return piece >= 0; }

  // Too small to be worth sharding, it is not worth offloading either.
  bool stays_whole() const { return !sharded_over.data; }
  GroupSpec frozen_if(bool is_frozen) const {
    GroupSpec spec = *this;
    spec.frozen = is_frozen;
    return spec;
  }
  bool operator==(const GroupSpec&) const = default;
};

// Each rank of a tensor-parallel group has a part of a matrix. It has a whole norm, and a part of its
// gradient's sum.
constexpr GroupSpec kMatrices = {.sharded_over = {.data = true, .tensor = true},
                                 .summed_over = {.data = true}};
constexpr GroupSpec kNorms = {.summed_over = {.data = true, .tensor = true}, .falls_out_of_input = true};

constexpr GroupSpec kBalance = {.summed_over = kNorms.summed_over,
                                .falls_out_of_input = true,
                                .format = Format{DType::f32},
                                .counts_tokens = true};

// Each rank of a tensor-parallel group has whole experts of its own.
constexpr GroupSpec experts_of_piece(int piece) {
  return {.sharded_over = kMatrices.sharded_over,
          .summed_over = kMatrices.summed_over,
          .falls_out_of_input = true,
          .piece = piece};
}

struct GroupCost {
  int64_t elements = 0;  // padding included
  GroupSpec spec = kMatrices;

  // If expert-parallel replicas have unequal shares: the elements of each, of which the above are the most.
  std::vector<int64_t> replica_elements;

  int64_t elements_of(int replica) const {
    return replica_elements.empty() ? elements : replica_elements[replica % replica_elements.size()];
  }

  // How many elements of that dtype take the room of its weights.
  double size_in(DType working) const {
    return static_cast<double>(elements * size_of(spec.format.value_or(Format{working}).element)) /
           static_cast<double>(size_of(working));
  }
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

  // A block's experts come in so many pieces, each with groups of its own. Its forward pass is a call for
  // each in turn, and its backward_input the same from the last piece back. So it never needs them all at
  // once.
  int pieces = 1;
  bool routes = false;  // its forward pass adds to the loads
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
  int64_t load_count = 0;      // the ops::Route::totals of all routers, one after another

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

  // How many of the unit's calls add to the gradient of one of its groups, for each micro-batch.
  int calls_for_gradient(int unit, int group) const {
    const GroupSpec& spec = groups[group].spec;
    return spec.falls_out_of_input && !spec.holds_experts() ? units[unit].pieces : 1;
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
