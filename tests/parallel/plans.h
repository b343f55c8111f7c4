#pragma once

// Plans of made-up models.

#include <functional>
#include <vector>

#include "planner/compile.h"
#include "planner/memory/footprint.h"

namespace strata {

using planner::compile;

// A rank's arenas, with what the ranks share on the first.
inline TierBytes memory_needed(const RankPlan& rank_plan) {
  return planner::footprint_of(rank_plan).arenas;
}

inline OptimizerState made_up_optimizer(int tensors, DType dtype) {
  return {std::vector<OptimizerState::Tensor>(tensors, {"state", dtype}), dtype != DType::bf16};
}

struct Shape {
  int data = 1, tensor = 1, pipeline = 1;
  int zero = 0;
  Order order = Order::one_f_one_b;
  int virtual_stages = 1;
  int wave = 1;
  int blocks = 2;
  int micro_batches = 3;
  Recompute recompute = Recompute::none;
};

// A tied embedding and head that cost nothing, and equal blocks, whose every size is 1 MiB or 2^20 elements.
Plan even_plan(const Shape& shape);

// With these homes for every group and unit, and four chunks in a group.
Plan offloaded(Plan plan, Offload::Homes homes, Tier activations = Tier::device);

// Checks the property on this many seeded plans, of every kind and with up to `most_ranks` ranks.
void expect_for_random_plans(int count, int most_ranks, const std::function<void(const Plan&)>& property);

using AllPrograms = std::vector<std::vector<Program>>;  // by rank

AllPrograms compile_all(const Plan& plan);
void verify_all(const AllPrograms& programs, const Plan& plan);

// After a test has changed a rank's actions.
void derive_waits_again(std::vector<Program>& programs);

}  // namespace strata
