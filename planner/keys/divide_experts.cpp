#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "planner/keys/make_layout.h"

namespace strata::planner {
namespace {

void check_degree(const Job& job, const Model& model, const std::vector<Stage>& stages, int64_t degree) {
  const std::string key = job.locate("parallel.expert");
  if (model.routers.empty())
    throw InputError("{} is {}, but this model has no experts. Use auto.", key, degree);
  const int64_t experts = std::ranges::min(model.routers, {}, &models::RouterLoads::experts).experts;
  int64_t replicas = 0;
  for (const Stage& stage : stages) replicas = std::gcd(replicas, stage.replicas());
  if (degree > experts)
    throw InputError("{} is {}, but a layer has only {}. Use {}.", key, degree, count_of(experts, "expert"),
                     divisors_of(replicas, experts));
  for (const Stage& stage : stages) {
    if (stage.replicas() % degree != 0) {
      throw InputError("{} is {}, which does not divide the {} of a stage. Use {}, or start more ranks.", key,
                       degree, count_of(stage.replicas(), "data-parallel replica"),
                       divisors_of(replicas, experts));
    }
    if (stage.shard_group % degree != 0 && degree % stage.shard_group != 0) {
      throw InputError("{} is {}, and {} shards over {} replicas. One of the two must divide the other.", key,
                       degree, job.locate("parallel.shard_group"), stage.shard_group);
    }
  }
}

bool is_even(const Stage& stage) {
  return std::ranges::count(stage.batch_shares, 1) == stage.replicas();
}

// A micro-batch has one size in all stages, and an expert one place in each group of replicas.
void check_shares(const Job& job, const std::vector<Stage>& stages, int64_t degree) {
  const std::vector<int64_t>& shares = stages.front().batch_shares;
  const auto differs = [&](const Stage& stage) { return stage.batch_shares != shares; };
  if (std::ranges::none_of(stages, differs) &&
      std::equal(shares.begin() + degree, shares.end(), shares.begin()))
    return;
  throw InputError(
      "{0} is {1}, so the batch_shares of {2} must be the same in every stage, and repeat after every {1} "
      "replicas.",
      job.locate("parallel.expert"), degree, job.locate("parallel.stages"));
}

}  // namespace

void check_expert_order(const Job& job, const Model& model) {
  const std::vector<std::vector<int32_t>>& orders = job.parallel.expert_order;
  if (orders.empty()) return;
  const std::string key = job.locate("parallel.expert_order");
  constexpr std::string_view kWayOut = "Use auto, or the order that strata plan --out writes for this model.";
  if (orders.size() != model.routers.size()) {
    throw InputError("{} has {}, but the model has {} with experts. {}", key,
                     count_of(std::ssize(orders), "list"), count_of(std::ssize(model.routers), "layer"),
                     kWayOut);
  }
  for (size_t number = 0; number < orders.size(); ++number) {
    const models::RouterLoads& router = model.routers[number];
    if (std::ssize(orders[number]) == router.experts) continue;
    throw InputError("{}[{}] names {}, but layer {} has {}. {}", key, number,
                     count_of(std::ssize(orders[number]), "expert"), router.layer, router.experts, kWayOut);
  }
}

void divide_experts(const Job& job, const Model& model, std::vector<Stage>& stages) {
  const int64_t degree = job.parallel.expert.value_or(1);
  if (degree == 1) return;
  check_degree(job, model, stages, degree);
  const bool are_even = std::ranges::all_of(stages, is_even);
  if (!are_even) check_shares(job, stages, degree);
  for (Stage& stage : stages) {
    stage.expert = static_cast<int>(degree);
    if (!are_even)
      stage.expert_shares = std::exchange(stage.batch_shares, std::vector<int64_t>(stage.replicas(), 1));
  }
}

}  // namespace strata::planner
