#include "parallel/round_robin/rotation.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace strata::inline parallel {
namespace {

constexpr double kTicksOfCostliestPass = 1024;

std::vector<int64_t> ticks_of(const std::vector<double>& costs) {
  const double most = std::max(1.0, *std::max_element(costs.begin(), costs.end()));
  std::vector<int64_t> ticks;
  ticks.reserve(costs.size());
  for (const double cost : costs)
    ticks.push_back(std::max<int64_t>(1, std::lround(cost / most * kTicksOfCostliestPass)));
  return ticks;
}

}  // namespace

double forward_cost(const UnitCost& unit, bool trains) {
  return unit.flops_per_token * (trains && unit.fuses_backward ? 3 : 1);
}

double backward_cost(const UnitCost& unit, Recompute recompute) {
  return unit.flops_per_token * (recompute == Recompute::full ? 3 : 2);
}

Rotation::Rotation(const Plan& plan)
    : plan_(plan), layout_(plan.layout), forward_segments_(plan.unit_count()) {
  STRATA_CHECK(layout_.rotates());
  const auto note = [&](std::vector<int>& segments, int segment) {
    const auto [first, end] = layout_.segments[segment];
    std::fill(segments.begin() + first, segments.begin() + end, segment);
  };
  int segment = 0;
  for (; !goes_backward(segment); ++segment) note(forward_segments_, segment);
  backward_segments_ = forward_segments_;
  for (; segment < layout_.segment_count(); ++segment) note(backward_segments_, segment);
}

int Rotation::rank_of(int segment, int micro_batch) const {
  const int64_t wave_pass = int64_t{micro_batch / layout_.wave} * layout_.segment_count() + segment;
  return static_cast<int>(wave_pass % layout_.stage_count());
}

std::vector<WavePass> Rotation::wave_passes() const {
  std::vector<WavePass> wave_passes;
  for (int first = 0; first < plan_.micro_batches; first += layout_.wave) {
    const int end = std::min(first + layout_.wave, plan_.micro_batches);
    for (int segment = 0; segment < layout_.segment_count(); ++segment)
      wave_passes.push_back({segment, rank_of(segment, first), first, end});
  }
  return wave_passes;
}

Schedule Rotation::schedule(bool trains) const {
  std::vector<double> costs(layout_.segment_count());
  for (int unit = 0; unit < plan_.unit_count(); ++unit) {
    const UnitCost& cost = plan_.models.front().units[unit];
    costs[forward_segment(unit)] += forward_cost(cost, trains);
    if (trains && !cost.fuses_backward)
      costs[backward_segment(unit)] += backward_cost(cost, plan_.recompute[unit]);
  }
  const std::vector<int64_t> ticks = ticks_of(costs);

  Schedule::Stage idle = {.replica_of = std::vector<int>(plan_.micro_batches)};
  for (int micro_batch = 0; micro_batch < plan_.micro_batches; ++micro_batch) idle.turns.add(true);
  Schedule schedule = {.stages = std::vector(layout_.stage_count(), idle)};
  schedule.forward_end.assign(ticks.size(), std::vector<int64_t>(plan_.micro_batches, -1));
  schedule.backward_end = schedule.forward_end;

  for (const auto& [segment, rank, first, end] : wave_passes()) {
    const bool backward = goes_backward(segment);
    if (backward && !trains) continue;
    std::vector<Task>& tasks = schedule.stages[rank].tasks;
    const int visit = tasks.empty() ? 0 : tasks.back().visit + 1;
    int64_t time = tasks.empty() ? 0 : tasks.back().end_time;
    for (int micro_batch = first; micro_batch < end; ++micro_batch) {
      if (segment > 0) time = std::max(time, end_time(schedule, segment - 1, micro_batch));
      time += ticks[segment];
      (backward ? schedule.backward_end : schedule.forward_end)[segment][micro_batch] = time;
      tasks.push_back({backward ? Pass::backward : Pass::forward, segment, micro_batch, visit, time});
    }
  }
  return schedule;
}

}  // namespace strata::inline parallel
