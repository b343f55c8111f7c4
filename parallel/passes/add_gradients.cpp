#include "parallel/passes/gradient_windows.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// A tied matrix's slab stays from the head to the embedding, which saves a reduction. It is alive at the peak
// of memory either way.
bool continues(const Action& last, const Action& next) {
  return last.unit == next.unit ? last.visit == next.visit : last.kind == ActionKind::forward_backward;
}

// For each group, in the order they end. A window has all of the step's actions or, where the gradient is
// scattered, those of one visit of a unit.
std::vector<std::vector<Window>> find_windows(const Program& program, const RankPlan& rank_plan) {
  std::vector<std::vector<Window>> windows(rank_plan.plan().group_count());
  for (size_t index = 0; index < program.actions.size(); ++index) {
    const Action& action = program.actions[index];
    if (!action.runs_unit()) continue;
    for (const int group : rank_plan.model().units[action.unit].groups) {
      if (!action.computes_gradient_of(rank_plan.model().groups[group])) continue;
      std::vector<Window>& own = windows[group];
      const Action* last = own.empty() ? nullptr : &program.actions[own.back().back()];
      if (last == nullptr || (rank_plan.placement(group).scatters_gradient && !continues(*last, action)))
        own.emplace_back();
      own.back().push_back(index);
    }
  }
  return windows;
}

// The last action before a window's reductions. On a GPU, an exchange that followed them could not start
// until the window had ended, though its data may be ready long before.
size_t last_before_reductions(const Program& program, const Plan& plan, const Window& window) {
  size_t index = window.back();
  while (plan.overlaps && index + 1 < program.actions.size() &&
         program.actions[index + 1].kind == ActionKind::exchange)
    ++index;
  return index;
}

}  // namespace

Program add_gradients(Program program, const RankPlan& rank_plan) {
  const std::vector<std::vector<Window>> windows = find_windows(program, rank_plan);
  Insertions insertions;
  for (int group = 0; group < rank_plan.plan().group_count(); ++group) {
    const Placement& placement = rank_plan.placement(group);
    const BufferId kept = program.state.groups[group].gradient;
    for (const Window& window : windows[group]) {
      const BufferId slab =
          placement.scatters_gradient
              ? program.add(part_of_group(Role::gradient, group, DType::f32, {0, placement.elements}))
              : kept;
      fill(program, insertions, group, window, slab);
      if (!placement.sharded()) continue;

      // The sum so far rides along in this rank's own part, so compute never waits for the reduction.
      if (&window != &windows[group].front() && !placement.shard.empty()) {
        Action add = local_action(ActionKind::add, program.actions[window.back()], group, slab,
                                  Access::update, placement.shard);
        bind(add, Role::source, kept, Access::read);
        insertions.after(window.back(), std::move(add));
      }
      Action scatter = collective_action(ActionKind::reduce_scatter, placement.sharers, group);
      bind(scatter, Role::source, slab, Access::read);
      bind(scatter, Role::target, kept, slab == kept ? Access::update : Access::write, placement.shard);
      insertions.after(last_before_reductions(program, rank_plan.plan(), window), std::move(scatter));
    }

    if (windows[group].empty() || !placement.has_copies || placement.shard.empty()) continue;
    Action sum = collective_action(ActionKind::all_reduce, placement.copies, group);
    bind(sum, Role::target, kept, Access::update, placement.shard);
    insertions.after(last_before_reductions(program, rank_plan.plan(), windows[group].back()),
                     std::move(sum));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
