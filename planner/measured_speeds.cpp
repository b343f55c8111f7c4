#include "planner/measured_speeds.h"

#include <algorithm>
#include <numeric>

#include "core/cpu/cpu_device.h"
#include "job/keys.h"
#include "planner/cluster/measured_cluster.h"
#include "planner/cost_model.h"
#include "planner/plan_job.h"

namespace strata::planner {
namespace {

constexpr double kUpdatedBytes = 7 * sizeof(float);  // read and written, for each trained element

// Of one micro-batch, forward and backward.
double unit_seconds(const UnitWork& work, Recompute recompute, const Card& card, const Problem& problem) {
  double seconds = 0;
  const auto add = [&](const std::vector<Work>& calls) {
    for (const Work& call : calls) {
      if (!call.is_collective())
        seconds += kernel_seconds(call, card, problem.dtype, problem.cluster.software);
    }
  };
  for (const std::vector<Work>* calls : {&work.forward, &work.backward_input, &work.backward_weights})
    add(*calls);
  if (recompute != Recompute::none) add(recompute == Recompute::full ? work.recompute : work.restore_cheap);
  return seconds;
}

// What a rank's kernels should take in a step, or 0 if it gets no micro-batch. `sizes` are those of its own.
double due_seconds(const Problem& problem, const Plan& plan, int number, int place, const Card& card,
                   const std::map<int64_t, int>& sizes) {
  const Layout& layout = plan.layout;
  const Stage& stage = layout.stages[number];
  const ModelCost& model = plan.models[number];
  const std::vector<int64_t>& shares = stage.state_shares;
  const double mean_share =
      std::reduce(shares.begin(), shares.end(), 0.0) / static_cast<double>(shares.size());
  const double updated_part =
      static_cast<double>(shares[place % shares.size()]) / mean_share / stage.shard_group;
  double seconds = 0;
  for (int segment = number; segment < layout.segment_count() && !sizes.empty();
       segment += layout.stage_count()) {
    for (int unit = layout.segments[segment].first_unit; unit < layout.segments[segment].end_unit; ++unit) {
      for (const auto& [size, count] : sizes) {
        const UnitWork& work = problem.work(Split::of(stage, layout, place / stage.tensor), size).of(unit);
        seconds += count * unit_seconds(work, plan.recompute[unit], card, problem);
      }
      for (const int group : model.units[unit].groups) {
        if (model.groups[group].spec.frozen) continue;
        seconds += kUpdatedBytes * static_cast<double>(model.groups[group].elements) * updated_part /
                   card.memory_rate;
      }
    }
  }
  return seconds;
}

// For each rank.
std::vector<double> due_seconds(const Problem& problem, const Choice& choice) {
  const Plan plan = problem.draft(choice).plan;
  const std::vector<Worker> workers = problem.workers_of(choice);
  const std::vector<int64_t> sequences = cut_batch(plan.layout, problem.sequences, plan.micro_batches);
  std::vector<double> seconds(workers.size());
  for (int number = 0; number < plan.layout.stage_count(); ++number) {
    const Stage& stage = plan.layout.stages[number];
    std::vector<std::map<int64_t, int>> sizes(stage.replicas());
    for (size_t index = 0; const int replica : deal_micro_batches(stage, plan.micro_batches)) {
      if (const int64_t size = sequences[index++]; size > 0) ++sizes[replica][size];
    }
    for (int place = 0; place < std::ssize(stage.ranks); ++place) {
      const int rank = stage.ranks[place], replica = place / stage.tensor;
      const Card& card = *workers[rank].card;
      // In round-robin order, all ranks have about the same work.
      seconds[rank] = plan.layout.rotates() ? 1 / arithmetic_of(card, problem.dtype).products
                                            : due_seconds(problem, plan, number, place, card, sizes[replica]);
    }
  }
  return seconds;
}

bool sums_alike(const Job& a, const Job& b) {
  return std::ranges::all_of(job::job_keys(), [&](const job::JobKey& key) {
    return (key.section() != "parallel" && key.name != "train.micro_batch") ||
           key.text_in(a) == key.text_in(b);
  });
}

}  // namespace

std::vector<double> measured_speeds(const Problem& problem, const Choice& choice,
                                    std::span<const double> busy_seconds, std::span<const double> before) {
  std::vector<double> speeds = due_seconds(problem, choice), known;
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    speeds[rank] = busy_seconds[rank] > 0 ? speeds[rank] / busy_seconds[rank] : 0;
    if (speeds[rank] > 0) known.push_back(speeds[rank]);
  }
  std::ranges::sort(known);
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    double& speed = speeds[rank];
    speed = speed > 0 ? speed / known[known.size() / 2] : before[rank];
    if (speed < kSpeedNoise && 1 < speed * kSpeedNoise) speed = 1;
  }
  return speeds;
}

Cluster with_speeds(Cluster cluster, std::span<const double> speeds) {
  const std::vector<Worker> workers = cluster.workers();
  std::vector<Card> cards;
  for (const Worker& worker : workers) {
    const double speed = speeds[cards.size()];
    Card& card = cards.emplace_back(*worker.card);
    for (double* rate : {&card.bf16.products, &card.bf16.attention, &card.fp32.products, &card.fp32.attention,
                         &card.fp8, &card.memory_rate})
      *rate *= speed;
    card.launch_seconds /= speed;
  }
  even_out(cards);
  for (size_t rank = 0; rank < workers.size(); ++rank)
    cluster.nodes.at(workers[rank].node).cards.at(workers[rank].local) = cards[rank];
  return cluster;
}

double gain_of_best_plan(const Problem& problem, const Choice& choice) {
  try {
    const Choice best = plan_job(problem).plans.front().choice;
    if (sums_alike(problem.job_for(best), problem.job_for(choice))) return 0;
    const auto seconds_of = [&](const Choice& each) {
      return try_choice(each, problem, {.threads = usable_cores(), .is_memory_rough = true})
          .prediction.step_seconds;
    };
    return std::max(1 - seconds_of(best) / seconds_of(choice), 0.0);
  } catch (const InputError&) {
    return 0;  // the job runs as it is, which is no reason to end it
  }
}

}  // namespace strata::planner
