#include "planner/simulator/simulate.h"

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/parallel_for.h"
#include "core/rank_group.h"
#include "offload/traffic.h"
#include "planner/compile.h"
#include "planner/memory/footprint.h"
#include "planner/memory/step_size.h"
#include "planner/simulator/step_graph.h"

namespace strata::planner {
namespace {

// A simulation of more actions waits for its turn.
constexpr double kActionsOfLargeStep = 60e3;

// Shorter waves are a worse guide than fewer, so whole ones may have this many times the actions.
constexpr double kWaveAllowance = 2;

constexpr double kWorthCoarsening = 0.8;  // of actions, for which chunks are made larger again
constexpr int kLeastSlots = 6;            // of larger chunks, which otherwise get as many bytes as before
// Each holds a program while it fills a rank's tiers.
constexpr int kMostThreads = 4;

// Whether work goes on after the step's results are in, and so slows the next.
bool trails(const StepGraph& graph) {
  const Timeline& timeline = graph.timeline();
  const double reported = timeline.end(graph.last_report());
  for (int task = 0; task < timeline.count(); ++task) {
    if (timeline.end(task) > 1.001 * reported) return true;
  }
  return false;
}

// The most that a cohort's actions take, by this measure of each.
template <typename Seconds>
double busiest(const StepGraph& graph, const std::vector<Program>& programs, const Seconds& seconds_of) {
  double most = 0;
  for (int cohort = 0; cohort < std::ssize(programs); ++cohort) {
    double seconds = 0;
    for (size_t index = 0; index < graph.spans(cohort).size(); ++index) {
      if (programs[cohort].actions[index].runs_unit())
        seconds += seconds_of(graph.spans(cohort)[index].first);
    }
    most = std::max(most, seconds);
  }
  return most;
}

// Follows what each task waited for last, from the step's end back to its start.
Spending critical_path(const StepGraph& graph) {
  const double start = graph.start();
  const Timeline& timeline = graph.timeline();
  Spending spending;
  for (int task = graph.last_report(); task != Timeline::kNone && timeline.end(task) > start;
       task = timeline.cause(task)) {
    const double taken = timeline.end(task) - std::max(timeline.start(task), start);
    if (taken == 0) continue;
    const Demand& demand = graph.demand(task);
    const double own = std::min(taken, demand.seconds);
    for (int what = 0; what < kSpentCount; ++what)
      spending[what] += demand.spending[what] * own / demand.seconds;
    spending.on(Spent::contention) += taken - own;
  }
  return spending;
}

std::string trace_of(const StepGraph& graph, const Scenario& scenario, const Cohorts& cohorts,
                     const std::vector<Program>& programs) {
  std::vector<std::string> traces;
  for (int cohort = 0; cohort < std::ssize(programs); ++cohort) {
    std::vector<TimedAction> timed;
    for (size_t index = 0; index < graph.spans(cohort).size(); ++index) {
      const auto [first, last] = graph.spans(cohort)[index];
      const double begun = graph.timeline().start(first);
      timed.push_back(
          {&programs[cohort].actions[index], begun - graph.start(), graph.timeline().end(last) - begun});
    }
    const std::vector<int>& ranks = cohorts.all[cohort].ranks;
    const std::string title =
        fmt::format("{} on {}, simulated", format_ranks(ranks), scenario.workers[ranks.front()].card->name);
    traces.push_back(trace_of_rank(ranks.front(), title, timed));
  }
  return join_traces(traces);
}

// A step's prediction but for its memory, and how long its busiest card is in the calls of units.
struct TimedStep {
  Prediction prediction;
  double compute_seconds = 0;
};

TimedStep replay(const Scenario& scenario, const Cluster& cluster, const Cohorts& cohorts,
                 const std::vector<Program>& programs, bool traces) {
  Prediction prediction;
  for (size_t cohort = 0; cohort < programs.size(); ++cohort) {
    const Program& program = programs[cohort];
    prediction.actions += std::ssize(program.actions);
    prediction.written_bytes +=
        offload::traffic_of(program).written_bytes * std::ssize(cohorts.all[cohort].ranks);
  }

  std::optional<StepGraph> graph(std::in_place, scenario, cluster, cohorts, programs, /*steps=*/1);
  if (trails(*graph)) graph.emplace(scenario, cluster, cohorts, programs, /*steps=*/3);

  prediction.step_seconds = graph->timeline().end(graph->last_report()) - graph->start();
  prediction.spending = critical_path(*graph);
  const double own_compute = busiest(*graph, programs, [&](int task) {
    return graph->demand(task).spending[static_cast<int>(Spent::compute)];
  });
  if (double& compute = prediction.spending.on(Spent::compute); scenario.plan.layout.stage_count() > 1) {
    prediction.spending.on(Spent::pipeline) = std::max(0.0, compute - own_compute);
    compute -= prediction.spending.on(Spent::pipeline);
  }
  if (traces) prediction.trace = trace_of(*graph, scenario, cohorts, programs);
  return {std::move(prediction),
          busiest(*graph, programs, [&](int task) { return graph->demand(task).seconds; })};
}

// The trace stays that of the longer.
TimedStep extend(const ShorterSteps& steps, const TimedStep& shorter, TimedStep timing,
                 double least_beyond_compute = 0) {
  Prediction& own = timing.prediction;
  timing.compute_seconds *= 1 + steps.reach * (steps.longer.micro_batches - steps.shorter.micro_batches) /
                                    steps.longer.micro_batches;
  // Short waves may hide their compute behind transfers, which long ones cannot.
  own.step_seconds = std::max(steps.extend(shorter.prediction.step_seconds, own.step_seconds),
                              timing.compute_seconds + least_beyond_compute);
  for (int what = 0; what < kSpentCount; ++what)
    own.spending[what] = steps.extend(shorter.prediction.spending[what], own.spending[what]);
  const double sum = std::accumulate(own.spending.begin(), own.spending.end(), 0.0);
  if (sum < own.step_seconds) own.spending.on(Spent::compute) += own.step_seconds - sum;
  for (double& seconds : own.spending) seconds *= std::min(1.0, own.step_seconds / sum);
  own.written_bytes = steps.extend(shorter.prediction.written_bytes, own.written_bytes);
  own.actions += shorter.prediction.actions;
  return timing;
}

// Its micro-batches are as long as before.
Scenario with_step(Scenario scenario, Plan plan) {
  scenario.sequences = std::llround(static_cast<double>(scenario.sequences) * plan.micro_batches /
                                    scenario.plan.micro_batches);
  scenario.plan = std::move(plan);
  return scenario;
}

// For finding the cohorts, which takes the schedule of all stages.
Plan affordable_step(Plan plan, double most_actions) {
  plan.offload = {};
  StepSize size;
  for (const Stage& stage : plan.layout.stages) size += size_step(RankPlan(plan, stage.ranks.front()));
  if (std::optional<ShorterSteps> steps = with_fewer_waves(plan, size, most_actions, 1))
    plan = std::move(steps->longer);
  if (std::optional<ShorterSteps> steps = with_shorter_waves(plan, size, kWaveAllowance * most_actions))
    plan = std::move(steps->longer);
  return plan;
}

class Simulation {
 public:
  Simulation(const Scenario& scenario, const Cluster& cluster, const SimulationOptions& options)
      : scenario_(scenario),
        cluster_(cluster),
        options_(options),
        threads_(std::min(options.threads, kMostThreads)),
        cohorts_(find_cohorts(with_step(scenario, affordable_step(scenario.plan, options.whole_actions)),
                              options.merging)),
        settled_(cohorts_.all.size()) {}

  Prediction run() && {
    if (std::ssize(cohorts_.all) > options_.most_cohorts) throw TooLarge(0);
    // Offloading only adds actions, so this saves filling the tiers.
    // Until those are filled, settled_ has all on the device.
    if (least_actions(scenario_.plan, size_of_all(scenario_.plan, cohorts_)) > kMostActionsAtOnce)
      throw TooLarge(0);
    parallel_for(std::ssize(settled_), threads_, [&](int64_t cohort) {
      Plan plan = scenario_.plan;
      scenario_.settle(plan, cohorts_.all[cohort].ranks.front());
      settled_[cohort] = {plan.scratch_bytes, plan.budget_bytes, std::move(plan.offload)};
    });
    size_ = size_of_all(scenario_.plan, cohorts_);
    while (coarsening_ < kMostCoarsening && least_actions(scenario_.plan, size_) > options_.whole_actions) {
      coarsening_ *= 2;
      const StepSize before = std::exchange(size_, size_of_all(scenario_.plan, cohorts_));
      if (least_actions(scenario_.plan, size_) > kWorthCoarsening * least_actions(scenario_.plan, before))
        break;
    }

    const std::optional<ShorterSteps> steps =
        with_fewer_waves(scenario_.plan, size_, options_.whole_actions, 1);
    TimedStep timing = time_waves(steps ? steps->longer : scenario_.plan);
    if (steps) {
      // The update can hide a short step's compute, but not that of further waves.
      const double beyond_compute = timing.prediction.step_seconds - timing.compute_seconds;
      timing = extend(*steps, time_waves(steps->shorter), std::move(timing), beyond_compute);
    }
    Prediction& prediction = timing.prediction;
    prediction.cohorts = static_cast<int>(cohorts_.all.size());
    prediction.memory.resize(scenario_.workers.size());
    parallel_for(std::ssize(settled_), threads_, [&](int64_t cohort) {
      const std::vector<int>& ranks = cohorts_.all[cohort].ranks;
      const Plan plan = plan_of(scenario_.plan, ranks.front(), 1);
      const RankPlan rank_plan(plan, ranks.front());
      TierBytes memory =
          (options_.is_memory_rough ? rough_footprint_of : quick_footprint_of)(rank_plan).total();
      memory[kOnHost] += scenario_.other_host_bytes(rank_plan);
      for (const int rank : ranks) prediction.memory[rank] = memory;
    });
    return std::move(prediction);
  }

 private:
  // What Scenario::settle chose for a cohort. It holds for steps of any length.
  struct Settled {
    int64_t scratch_bytes = 0;
    TierBytes budget_bytes = {};
    Offload offload;
  };

  Plan plan_of(Plan plan, int rank, int coarsening) const {
    const Settled& own = settled_[cohorts_.of_rank[rank]];
    plan.scratch_bytes = own.scratch_bytes;
    plan.budget_bytes = own.budget_bytes;
    plan.offload = own.offload;
    plan.offload.chunk_elements *= coarsening;
    for (int& slots : plan.offload.slots) slots = std::max(slots / coarsening, std::min(slots, kLeastSlots));
    return plan;
  }

  StepSize size_of_all(const Plan& common, const Cohorts& cohorts) const {
    StepSize size;
    for (const Cohort& cohort : cohorts.all) {
      const Plan plan = plan_of(common, cohort.ranks.front(), coarsening_);
      size += size_step(RankPlan(plan, cohort.ranks.front()));
    }
    return size;
  }

  TimedStep time_waves(const Plan& plan) const {
    const std::optional<ShorterSteps> steps =
        with_shorter_waves(plan, size_, kWaveAllowance * options_.whole_actions);
    if (!steps) return time_step(plan);
    TimedStep longer = time_step(steps->longer);
    return extend(*steps, time_step(steps->shorter), std::move(longer));
  }

  TimedStep time_step(const Plan& common) const {
    const Scenario scenario = with_step(scenario_, common);
    const Cohorts cohorts = find_cohorts(scenario, options_.merging);
    const double actions = size_of_all(common, cohorts).actions(common);
    if (actions > kMostActionsAtOnce) throw TooLarge(kActionsOfFilling * std::ssize(settled_));

    const bool is_large = actions > kActionsOfLargeStep;
    std::unique_lock<std::mutex> turn;
    if (is_large && options_.large_turn != nullptr) turn = std::unique_lock(*options_.large_turn);
    std::vector<Program> programs(cohorts.all.size());
    parallel_for(std::ssize(programs), threads_, [&](int64_t cohort) {
      const int rank = cohorts.all[cohort].ranks.front();
      const Plan plan = plan_of(common, rank, coarsening_);
      programs[cohort] = compile_steady_step(RankPlan(plan, rank));
    });
    TimedStep timing = replay(scenario, cluster_, cohorts, programs, options_.traces);
    programs.clear();
    if (is_large) malloc_trim(0);  // or each thread would keep what its largest simulation took
    return timing;
  }

  const Scenario& scenario_;
  const Cluster& cluster_;
  const SimulationOptions& options_;
  int threads_;
  Cohorts cohorts_;
  std::vector<Settled> settled_;
  int coarsening_ = 1;  // of the chunks, for timing
  StepSize size_;       // of all cohorts
};

}  // namespace

Spent Prediction::bottleneck() const {
  return static_cast<Spent>(std::ranges::max_element(spending) - spending.begin());
}

Prediction simulate(const Scenario& scenario, const Cluster& cluster, const SimulationOptions& options) {
  return Simulation(scenario, cluster, options).run();
}

}  // namespace strata::planner
