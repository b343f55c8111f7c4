#include <algorithm>
#include <map>

#include "parallel/scheduler.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

void check_forward_passes(const Program& program, const RankPlan& rank_plan) {
  std::map<std::array<int, 3>, int>
      passes;  // by unit, micro-batch and piece: those found, less those expected
  for (const Action& action : program.actions) {
    if (action.kind == ActionKind::forward || action.kind == ActionKind::forward_backward)
      ++passes[{action.unit, action.micro_batch, action.piece}];
  }
  const auto is_duty = scheduler_of(rank_plan.layout()).forward_duties(rank_plan);
  for (int micro_batch = 0; micro_batch < rank_plan.plan().micro_batches; ++micro_batch) {
    for (int unit = 0; unit < rank_plan.plan().unit_count(); ++unit) {
      const int pieces = is_duty(unit, micro_batch) ? rank_plan.model().units[unit].pieces : 0;
      for (int piece = 0; piece < pieces; ++piece) --passes[{unit, micro_batch, piece}];
    }
  }
  for (const auto& [pass, excess] : passes) {
    if (excess != 0)
      throw program_fault(program, "micro-batch {} does not pass unit {} once", pass[1], pass[0]);
  }
}

// A total starts once, takes each term, is summed over all ranks, goes to the host and is reported: in that
// order.
template <typename IsTerm>
void check_total(const Program& program, const RankPlan& rank_plan, Role role, const IsTerm& is_term) {
  enum class Phase : uint8_t { unset, open, summed, stored, reported } phase = Phase::unset;
  const Phase complete = rank_plan.layout().rank_count() > 1 ? Phase::summed : Phase::open;
  const std::string name = to_text(Buffer{.role = role});
  BufferId total = kNoBuffer;
  for (const Action& action : program.actions) {
    const auto binding =
        std::find_if(action.bindings.begin(), action.bindings.end(),
                     [&](const Binding& bound) { return program.buffers[bound.buffer].role == role; });
    const bool is_bound = binding != action.bindings.end();
    if (!is_bound && !is_term(action)) continue;
    const auto advance = [&](Phase from, Phase to) {
      if (!is_bound || phase != from || (from != Phase::unset && binding->buffer != total))
        throw program_fault(program, action, "is out of turn in the sum of the {}", name);
      phase = to;
      total = action.kind == ActionKind::store ? action.find(Role::target)->buffer : binding->buffer;
    };
    if (action.kind == ActionKind::all_reduce && action.process_group == ProcessGroup::world) {
      advance(Phase::open, Phase::summed);
    } else if (action.kind == ActionKind::store) {
      advance(complete, Phase::stored);
    } else if (action.kind == ActionKind::report) {
      advance(Phase::stored, Phase::reported);
    } else {
      advance(is_bound && is_term(action) && binding->access == Access::update ? Phase::open : Phase::unset,
              Phase::open);
    }
  }
  if (phase != Phase::reported) throw program_fault(program, "the {} is not reported", name);
}

}  // namespace

void verify_results(const Program& program, const RankPlan& rank_plan) {
  if (program.kind == ProgramKind::drain) return;
  check_forward_passes(program, rank_plan);
  if (program.kind == ProgramKind::predict) return;
  check_total(program, rank_plan, Role::loss,
              [&](const Action& action) { return action.unit == rank_plan.plan().unit_count() - 1; });
  if (!trains(program.kind)) return;
  check_total(program, rank_plan, Role::square_norm,
              [](const Action& action) { return action.kind == ActionKind::measure; });
  if (rank_plan.model().load_count == 0) return;
  check_total(program, rank_plan, Role::loads, [&](const Action& action) {
    return action.runs_unit() && action.adds_loads(rank_plan.model().units[action.unit]);
  });
}

}  // namespace strata::inline parallel
