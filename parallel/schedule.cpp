#include "parallel/schedule.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace strata::inline parallel {
namespace {

constexpr int64_t kNotYet = -1;

// The clock is coarse, so that stages of about equal cost pass their transfers at equal times, in one
// exchange.
constexpr double kTicksOfCostliestSegment = 32;

// A listed stage with less of the busiest one's work probably has slower cards, so the clock takes it to be
// as busy. A stage that is faster than the clock says only waits, but a slower one holds up all later
// transfers.
constexpr double kLightLoad = 0.75;

struct SegmentTicks {
  int64_t split = 0;  // of one of the three passes through the units that keep them apart
  int64_t fused = 0;

  int64_t of(Pass pass, bool trains) const {
    const int64_t ticks = pass == Pass::forward    ? split + fused * (trains ? 3 : 1)
                          : pass == Pass::backward ? 2 * split
                                                   : split;
    return std::max<int64_t>(ticks, 1);
  }
};

std::vector<SegmentTicks> segment_ticks(const Plan& plan, const Schedule& schedule) {
  const Layout& layout = plan.layout;
  std::vector<std::pair<double, double>> flops(layout.segment_count());
  std::vector<double> loads(layout.stage_count());
  for (int segment = 0; segment < layout.segment_count(); ++segment) {
    auto& [split, fused] = flops[segment];
    for (int unit = layout.segments[segment].first_unit; unit < layout.segments[segment].end_unit; ++unit) {
      const UnitCost& cost = plan.models[layout.stage_of(segment)].units[unit];
      (cost.fuses_backward ? fused : split) += cost.flops_per_token;
    }
    loads[layout.stage_of(segment)] +=
        (split + fused) * schedule.stages[layout.stage_of(segment)].turns.count();
  }
  const double busiest = std::ranges::max(loads);
  double most = 1;
  for (int segment = 0; segment < layout.segment_count(); ++segment) {
    auto& [split, fused] = flops[segment];
    if (const double load = loads[layout.stage_of(segment)];
        layout.is_listed && load > 0 && load < kLightLoad * busiest) {
      split *= busiest / load;
      fused *= busiest / load;
    }
    most = std::max(most, split + fused);
  }
  std::vector<SegmentTicks> ticks;
  ticks.reserve(flops.size());
  for (const auto& [split, fused] : flops) {
    ticks.push_back({std::lround(split / most * kTicksOfCostliestSegment),
                     std::lround(fused / most * kTicksOfCostliestSegment)});
  }
  return ticks;
}

// Starts the task as soon as its stage is free and its inputs are ready. Returns false if one has no time
// yet.
bool try_timing(Schedule& schedule, const Runs& turns, Task& task, int64_t free_at, int64_t ticks) {
  auto& ends = task.pass == Pass::forward ? schedule.forward_end : schedule.backward_end;
  const int source = task.segment + (task.pass == Pass::forward ? -1 : 1);
  const int first = turns.first(task.turn), end = turns.end(task.turn);
  const bool passes_on = task.pass != Pass::backward_weights;
  for (int micro_batch = first; passes_on && source >= 0 && source < std::ssize(ends) && micro_batch < end;
       ++micro_batch) {
    if (ends[source][micro_batch] == kNotYet) return false;
    free_at = std::max(free_at, ends[source][micro_batch]);
  }
  task.end_time = free_at + ticks;
  if (passes_on) std::fill_n(ends[task.segment].begin() + first, end - first, task.end_time);
  return true;
}

void time_tasks(Schedule& schedule, const Plan& plan, bool trains) {
  const std::vector<SegmentTicks> ticks = segment_ticks(plan, schedule);
  schedule.forward_end.assign(ticks.size(), std::vector(plan.micro_batches, kNotYet));
  schedule.backward_end = schedule.forward_end;
  std::vector<size_t> timed(schedule.stages.size());
  for (bool done = false; !done;) {
    bool advanced = false;
    done = true;
    for (size_t number = 0; number < timed.size(); ++number) {
      Schedule::Stage& stage = schedule.stages[number];
      for (size_t& next = timed[number]; next < stage.tasks.size(); ++next) {
        Task& task = stage.tasks[next];
        const int64_t free_at = next == 0 ? 0 : stage.tasks[next - 1].end_time;
        if (!try_timing(schedule, stage.turns, task, free_at, ticks[task.segment].of(task.pass, trains)))
          break;
        advanced = true;
      }
      done = done && timed[number] == stage.tasks.size();
    }
    STRATA_CHECK(advanced);
  }
}

}  // namespace

void Runs::add(bool starts_run) {
  if (starts_run) firsts_.push_back(static_cast<int>(runs_.size()));
  runs_.push_back(count() - 1);
}

int Schedule::Stage::micro_batch_of(int turn, int replica) const {
  const auto end = replica_of.begin() + turns.end(turn);
  const auto found = std::find(replica_of.begin() + turns.first(turn), end, replica);
  return found == end ? -1 : static_cast<int>(found - replica_of.begin());
}

Schedule schedule_stages(const Plan& plan, bool trains) {
  Schedule schedule;
  for (const Stage& stage : plan.layout.stages)
    schedule.stages.push_back({.replica_of = deal_micro_batches(stage, plan.micro_batches)});
  order_tasks(plan, schedule.stages);
  for (Schedule::Stage& stage : schedule.stages)
    std::erase_if(stage.tasks, [&](const Task& task) { return !trains && task.pass != Pass::forward; });
  time_tasks(schedule, plan, trains);
  return schedule;
}

}  // namespace strata::inline parallel
