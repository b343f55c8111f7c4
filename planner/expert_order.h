#pragma once

// Deals each layer's experts to the ranks that hold them, by the tokens that each expert gets.

#include <optional>
#include <span>
#include <vector>

#include "models/model.h"
#include "parallel/layout.h"

namespace strata::planner {

using ExpertOrder = std::vector<std::vector<int32_t>>;  // as in ExpertShare

// A rank that has a run of a layer's order.
struct Holder {
  int64_t experts = 0;
  double share = 0;  // of the work; those of a layer add up to 1
};

// In the order of their runs: a stage's expert-parallel replicas, and within each its tensor-parallel ranks.
std::vector<Holder> holders_of(int64_t experts, const Stage& stage);

// The most that a holder has of the tokens, over its share. It is 1 if they are even.
double busiest_load(std::span<const double> tokens, std::span<const int32_t> order,
                    std::span<const Holder> holders);

// An order in which no exchange of two experts relieves the busiest holder. It is `order`, unless it is
// better.
std::vector<int32_t> deal_experts(std::span<const double> tokens, std::vector<int32_t> order,
                                  std::span<const Holder> holders);

struct Dealing {
  ExpertOrder order;
  double load_before = 1, load_after = 1;  // the mean of the layers' busiest_load
};

// `tokens` has those of each expert, for each layer that has any, and `order` is the job's. Nothing if the
// tokens are those of another model.
std::optional<Dealing> deal_experts(const std::vector<std::vector<double>>& tokens, const ExpertOrder& order,
                                    const Model& model, const Layout& layout);

}  // namespace strata::planner
