#include <algorithm>
#include <map>
#include <tuple>

#include "parallel/passes/gradient_windows.h"
#include "parallel/passes/timed_insertions.h"
#include "parallel/round_robin/rotation.h"
#include "parallel/round_robin/round_robin.h"

namespace strata::inline parallel {
namespace {

// One wave pass's part of a group's gradient.
struct Term {
  int group = 0, unit = 0;
  WavePass wave_pass;
  bool is_first = false;  // of its group
  int64_t time = 0;       // by which it and all earlier terms of its group are ready
};

std::vector<Term> find_terms(const RankPlan& rank_plan, const Schedule& schedule) {
  const Rotation rotation(rank_plan.plan());
  std::vector<Term> terms;
  std::vector<int64_t> times(rank_plan.plan().group_count(), -1);
  for (const WavePass& wave_pass : rotation.wave_passes()) {
    const auto [first, end] = rank_plan.layout().segments[wave_pass.segment];
    const int64_t ready = rotation.end_time(schedule, wave_pass.segment, wave_pass.end_micro_batch - 1);
    for (int unit = end - 1; unit >= first; --unit) {
      if (rotation.backward_segment(unit) != wave_pass.segment) continue;
      for (const int group : rank_plan.model().units[unit].groups) {
        if (rank_plan.placement(group).frozen) continue;
        terms.push_back({group, unit, wave_pass, times[group] < 0, std::max(times[group], ready)});
        times[group] = terms.back().time;
      }
    }
  }
  return terms;
}

// By group, unit and wave.
std::map<std::tuple<int, int, int>, Window> find_owned_windows(const Program& program,
                                                               const RankPlan& rank_plan) {
  std::map<std::tuple<int, int, int>, Window> windows;
  for (size_t index = 0; index < program.actions.size(); ++index) {
    const Action& action = program.actions[index];
    if (!action.runs_unit()) continue;
    for (const int group : rank_plan.model().units[action.unit].groups) {
      if (action.computes_gradient_of(rank_plan.model().groups[group]))
        windows[{group, action.unit, action.micro_batch / rank_plan.layout().wave}].push_back(index);
    }
  }
  return windows;
}

// The end of the rank's first task after `time`. What arrives then is there by now, so compute need not wait.
int64_t one_task_later(const std::vector<Task>& tasks, int64_t time) {
  const auto next = std::ranges::upper_bound(tasks, time, {}, &Task::end_time);
  return next == tasks.end() ? time : next->end_time;
}

}  // namespace

// The owner's own terms take the same way, so the bits do not depend on who has which wave pass.
Program add_owned_gradients(Program program, const RankPlan& rank_plan, const Schedule& schedule) {
  if (!trains(program.kind)) return program;
  const auto windows = find_owned_windows(program, rank_plan);
  Insertions insertions;
  TimedActions moves;
  for (const Term& term : find_terms(rank_plan, schedule)) {
    const int owner = rank_plan.layout().owners[term.group];
    const bool owns = owner == rank_plan.rank(), computes = term.wave_pass.rank == rank_plan.rank();
    if (!owns && !computes) continue;
    const Range whole = {0, rank_plan.placement(term.group).elements};
    const BufferId kept = program.state.groups[term.group].gradient;
    const BufferId slab = owns && term.is_first
                              ? kept
                              : program.add(part_of_group(Role::gradient, term.group, DType::f32, whole));
    if (computes) {
      const int wave = term.wave_pass.first_micro_batch / rank_plan.layout().wave;
      fill(program, insertions, term.group, windows.at({term.group, term.unit, wave}), slab);
    }
    if (owns != computes) {
      Action exchange = collective_action(ActionKind::exchange, ProcessGroup::shard, term.group);
      bind_message(exchange, slab, whole, computes ? owner : term.wave_pass.rank, computes);
      moves.emplace(term.time, std::move(exchange));
    }
    if (owns && !term.is_first) {
      Action add = {.kind = ActionKind::add, .group = term.group};
      bind(add, Role::source, slab, Access::read);
      bind(add, Role::target, kept, Access::update);
      moves.emplace(one_task_later(schedule.stages[rank_plan.stage_number()].tasks, term.time),
                    std::move(add));
    }
  }
  return insert_by_time(insertions.into(std::move(program)), std::move(moves));
}

}  // namespace strata::inline parallel
