// What the round-robin schedule needs of a job.

#include "core/error.h"
#include "core/text.h"
#include "parallel/round_robin/plan_rotation.h"
#include "planner/keys/make_layout.h"

namespace strata::planner {
namespace {

void check_keys(const Job& job, int ranks) {
  const Job::Parallel& keys = job.parallel;
  const auto check = [&](std::string_view key, Auto<int64_t> given, bool contradicts,
                         std::string_view reason) {
    if (!contradicts) return;
    throw InputError("{} is {}, but the round-robin schedule {}. Use auto, or parallel.schedule=layer-major.",
                     job.locate(key), given.value(), reason);
  };
  const std::string all = fmt::format("makes one pipeline of the job's {}", count_of(ranks, "rank"));
  check("parallel.tensor", keys.tensor, keys.tensor > 1, "splits no layer");
  check("parallel.expert", keys.expert, keys.expert > 1, "splits no layer");
  check("parallel.data", keys.data, keys.data > 1, all);
  check("parallel.pipeline", keys.pipeline, keys.pipeline.value_or(ranks) != ranks, all);
  check("parallel.zero", keys.zero, keys.zero > 0, "already keeps all state only once");
  check("parallel.shard_group", keys.shard_group, keys.shard_group > 1, "already keeps all state only once");
  check("parallel.virtual_stages", keys.virtual_stages, keys.virtual_stages > 1, "cuts the model by itself");
  if (job.offload.parameters.value_or(Tier::host) != Tier::host) {
    throw InputError(
        "{} is {}, but the round-robin schedule keeps the weights in host memory that all ranks share. Use "
        "auto, or parallel.schedule=layer-major.",
        job.locate("offload.parameters"), name_of(*job.offload.parameters));
  }
  if (keys.transport != Transport::fp32) {
    throw InputError(
        "{} is {}, but the round-robin schedule has no replicas to sum gradients over. Use fp32, or "
        "parallel.schedule=layer-major.",
        job.locate("parallel.transport"), name_of(keys.transport));
  }
  if (!keys.stages.empty()) {
    throw InputError("{} is given, but the round-robin schedule {}. Remove it, or use another schedule.",
                     job.locate("parallel.stages"), all);
  }
}

}  // namespace

Layout round_robin_layout(const Job& job, int units, int ranks) {
  check_keys(job, ranks);
  Layout layout = {.stages = {}, .segments = {{0, units}}, .order = Order::round_robin};
  for (int rank = 0; rank < ranks; ++rank) layout.stages.push_back({.ranks = {rank}});
  return layout;
}

void mention_idle_rotation(const Plan& plan, Reporter& reporter) {
  if (!plan.layout.rotates() || plan.purpose != Purpose::train) return;
  const double efficiency = rotation_efficiency(plan);
  if (efficiency >= 0.5) return;
  reporter.notice(fmt::format(
      "With {} in waves of {}, the {} ranks will be idle for about {:.0f}% of a step. Use {}, or fewer "
      "ranks.",
      plan.micro_batches == 1 ? "1 micro-batch" : fmt::format("{} micro-batches", plan.micro_batches),
      plan.layout.wave, plan.layout.rank_count(), 100 * (1 - efficiency),
      plan.micro_batches < 2 * plan.layout.rank_count()
          ? "a larger train.global_batch, a smaller train.micro_batch"
          : "another parallel.wave"));
}

}  // namespace strata::planner
