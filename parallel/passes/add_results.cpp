#include <algorithm>
#include <utility>

#include "core/tensor.h"
#include "parallel/passes/insertions.h"
#include "parallel/passes/pace.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// A result that actions add to. The first of them overwrites it.
class Total {
 public:
  Total(Program& program, Role role, DType dtype, int64_t bytes)
      : buffer_{.role = role, .bytes = bytes, .dtype = dtype}, id_(program.add(buffer_)) {}

  void add_from(Action& action) {
    bind(action, buffer_.role, id_, std::exchange(started_, true) ? Access::update : Access::write);
  }

  // For terms that each have an element of their own.
  Action clear() {
    started_ = true;
    return {.kind = ActionKind::clear, .bindings = {{Role::target, id_, Access::write}}};
  }
  void add_from(Action& action, int element) {
    bind(action, buffer_.role, id_, Access::update, Range{element, 1});
  }

  // Sums it over all ranks, and binds it to `report`.
  void finish(Program& program, const RankPlan& rank_plan, Action& report) {
    if (!started_) program.actions.push_back(clear());
    if (rank_plan.layout().rank_count() > 1) {
      program.actions.push_back(collective_action(ActionKind::all_reduce, ProcessGroup::world));
      bind(program.actions.back(), Role::target, id_, Access::update);
    }
    buffer_.tier = Tier::host;
    const BufferId copy = program.add(buffer_);
    program.actions.push_back(
        {.kind = ActionKind::store,
         .stream = StreamKind::download,
         .bindings = {{Role::source, id_, Access::read}, {Role::target, copy, Access::write}}});
    bind(report, buffer_.role, copy, Access::read);
  }

 private:
  Buffer buffer_;
  BufferId id_;
  bool started_ = false;
};

// Each wave has its own term, so it changes no bit which rank has which head.
Total add_losses_of_waves(Program& program, const RankPlan& rank_plan) {
  const int wave = rank_plan.layout().wave;
  Total loss(program, Role::loss, DType::f64,
             divide_up(rank_plan.plan().micro_batches, wave) * size_of(DType::f64));
  program.actions.insert(program.actions.begin(), loss.clear());
  for (Action& action : program.actions) {
    if (action.unit == rank_plan.plan().unit_count() - 1) loss.add_from(action, action.micro_batch / wave);
  }
  return loss;
}

// The loss, or the logits.
Total add_answer(Program& program, const RankPlan& rank_plan) {
  Total answer = program.kind == ProgramKind::predict
                     ? Total(program, Role::logits, DType::f32, rank_plan.model().logit_bytes)
                     : Total(program, Role::loss, DType::f64, sizeof(double));
  for (Action& action : program.actions) {
    if (action.unit == rank_plan.plan().unit_count() - 1 && !action.is_idle()) answer.add_from(action);
  }
  return answer;
}

Total add_loads(Program& program, const RankPlan& rank_plan) {
  Total loads(program, Role::loads, DType::f64, rank_plan.model().load_count * size_of(DType::f64));
  program.actions.insert(program.actions.begin(), loads.clear());
  for (Action& action : program.actions) {
    if (action.runs_unit() && !action.is_idle() && action.adds_loads(rank_plan.model().units[action.unit]))
      loads.add_from(action);
  }
  return loads;
}

// A gradient that compute completes is measured at once. One that a reduction completes is measured after all
// else, so that compute does not wait for it, or a unit later if it is offloaded. Each group has its own
// term, so their order changes no bit.
Program add_measures(Program program, const RankPlan& rank_plan, Total& square_norm) {
  std::vector<std::pair<size_t, int>> last_writes(rank_plan.plan().group_count());  // action and group
  for (size_t index = 0; index < program.actions.size(); ++index) {
    for (const Binding& binding : program.actions[index].bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (buffer.role == Role::gradient && binding.access != Access::read)
        last_writes[buffer.owner].first = index;
    }
  }
  for (int group = 0; group < rank_plan.plan().group_count(); ++group) last_writes[group].second = group;
  std::sort(last_writes.begin(), last_writes.end());

  const Pace pace(program, rank_plan.plan());
  Insertions insertions;
  insertions.before(0, square_norm.clear());
  for (const auto& [index, group] : last_writes) {
    if (rank_plan.placement(group).measured.empty()) continue;
    Action measure = {.kind = ActionKind::measure, .group = group};
    bind(measure, Role::gradient, program.state.groups[group].gradient, Access::read,
         rank_plan.placement(group).measured);
    square_norm.add_from(measure, group);
    const bool is_resident = rank_plan.plan().offload.homes_of(group).gradient == Tier::device;
    const size_t later = is_resident ? program.actions.size() : pace.start_of_beat(pace.beat(index) + 2);
    insertions.before(program.actions[index].stream == StreamKind::compute ? index + 1 : later,
                      std::move(measure));
  }
  return insertions.into(std::move(program));
}

}  // namespace

Program add_results(Program program, const RankPlan& rank_plan) {
  if (program.kind == ProgramKind::drain) return program;
  Action report = {.kind = ActionKind::report, .stream = StreamKind::host};
  std::optional<Total> square_norm;
  if (trains(program.kind)) {
    square_norm.emplace(program, Role::square_norm, DType::f64,
                        rank_plan.plan().group_count() * size_of(DType::f64));
    program = add_measures(std::move(program), rank_plan, *square_norm);
  }

  Total answer =
      rank_plan.layout().rotates() ? add_losses_of_waves(program, rank_plan) : add_answer(program, rank_plan);
  answer.finish(program, rank_plan, report);
  if (square_norm) square_norm->finish(program, rank_plan, report);
  if (trains(program.kind) && rank_plan.model().load_count > 0)
    add_loads(program, rank_plan).finish(program, rank_plan, report);
  program.actions.push_back(std::move(report));
  return program;
}

}  // namespace strata::inline parallel
