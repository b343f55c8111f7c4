#include <algorithm>
#include <utility>

#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata {
namespace {

// A result that actions add to. The first of them overwrites it.
class Total {
 public:
  Total(Program& program, Role role, DType dtype, int64_t bytes)
      : buffer_{.role = role, .bytes = bytes, .dtype = dtype}, id_(program.add(buffer_)) {}

  void add_from(Action& action) {
    bind(action, buffer_.role, id_, std::exchange(started_, true) ? Access::update : Access::write);
  }

  // Sums it over all ranks, and binds it to `report`.
  void finish(Program& program, const Seat& seat, Action& report) {
    if (!started_)
      program.actions.push_back(
          {.kind = ActionKind::clear, .bindings = {{Role::target, id_, Access::write}}});
    if (seat.layout().rank_count() > 1) {
      program.actions.push_back(team_action(ActionKind::all_reduce, Team::everyone));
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

// A gradient that compute completes is measured at once. One that a reduction completes is measured after all
// else, so that compute does not wait for it.
Program add_measures(Program program, const Seat& seat) {
  std::vector<std::pair<size_t, int>> last_writes(seat.plan().group_count());  // the action, and the group
  for (size_t index = 0; index < program.actions.size(); ++index) {
    for (const Binding& binding : program.actions[index].bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (buffer.role == Role::gradient && binding.access != Access::read)
        last_writes[buffer.owner].first = index;
    }
  }
  for (int group = 0; group < seat.plan().group_count(); ++group) last_writes[group].second = group;
  std::sort(last_writes.begin(), last_writes.end());

  Insertions insertions;
  for (const auto& [index, group] : last_writes) {
    if (seat.placement(group).measured.empty()) continue;
    Action measure = {.kind = ActionKind::measure, .group = group};
    bind(measure, Role::gradient, program.state.groups[group].gradient, Access::read,
         seat.placement(group).measured);
    const bool at_once = program.actions[index].stream == StreamKind::compute;
    insertions.before(at_once ? index + 1 : program.actions.size(), std::move(measure));
  }
  return insertions.into(std::move(program));
}

}  // namespace

Program add_results(Program program, const Seat& seat) {
  if (program.kind == ProgramKind::drain) return program;
  Action report = {.kind = ActionKind::report, .stream = StreamKind::host};
  if (trains(program.kind)) program = add_measures(std::move(program), seat);

  Total answer = program.kind == ProgramKind::predict
                     ? Total(program, Role::logits, DType::f32, seat.model().logit_bytes)
                     : Total(program, Role::loss, DType::f64, sizeof(double));
  for (Action& action : program.actions) {
    if (action.unit == seat.plan().unit_count() - 1 && !action.is_idle()) answer.add_from(action);
  }
  answer.finish(program, seat, report);

  if (trains(program.kind)) {
    Total square_norm(program, Role::square_norm, DType::f64, sizeof(double));
    for (Action& action : program.actions) {
      if (action.kind == ActionKind::measure) square_norm.add_from(action);
    }
    square_norm.finish(program, seat, report);
  }
  program.actions.push_back(std::move(report));
  return program;
}

}  // namespace strata
