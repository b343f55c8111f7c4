#include "offload/traffic.h"

#include <algorithm>
#include <limits>

#include "offload/fill_tiers.h"

namespace strata::offload {

void Traffic::add(const Program& program, const Action& action) {
  if (action.stream == StreamKind::host_update)
    host_update_elements += program.part_of(action.bindings.front()).count;
  if (!action.moves()) return;
  const Binding& source = action.bindings.front();
  const int64_t bytes = program.bytes_of(source);
  if (action.kind == ActionKind::load) loaded_bytes += bytes;
  if (action.kind == ActionKind::store) stored_bytes += bytes;
  if (action.kind == ActionKind::read) read_bytes += bytes;
  if (action.kind == ActionKind::write) written_bytes += bytes;
}

double Traffic::seconds(const Rates& rates) const {
  const auto time = [](int64_t amount, double rate) {
    return amount <= 0 ? 0 : static_cast<double>(amount) / rate;
  };
  return std::max({time(std::max(loaded_bytes, stored_bytes), rates.link_bytes),
                   time(read_bytes, rates.read_bytes) + time(written_bytes, rates.write_bytes),
                   time(host_update_elements, rates.host_update_elements)});
}

Traffic traffic_of(const Program& program) {
  Traffic traffic;
  for (const Action& action : program.actions) traffic.add(program, action);
  return traffic;
}

double hiding_tokens(const Program& steady_step, const RankPlan& rank_plan, int64_t micro_batch_tokens,
                     const Rates& rates) {
  const ModelCost& model = rank_plan.model();
  const bool streams = !rank_plan.plan().offload.holds_experts && moves_experts(rank_plan);
  // Experts that stream travel with each micro-batch, as activations do.
  const auto is_for_step = [&](const Action& action) {
    if (action.group < 0) return false;
    if (!streams || !action.moves() || !model.groups[action.group].spec.holds_experts()) return true;
    const Role role = steady_step.buffers[action.bindings.front().buffer].role;
    return role != Role::weights && role != Role::gradient;
  };
  Traffic state, activations, updating;
  double flops = 0, forward_flops = 0;  // for one token of each micro-batch
  int64_t micro_batches = 0;
  for (const Action& action : steady_step.actions) {
    (is_for_step(action) ? state : activations).add(steady_step, action);
    if (action.kind == ActionKind::update) updating = state;
    if (action.kind == ActionKind::stage) ++micro_batches;
    if (!action.runs_unit() || action.kind == ActionKind::restore_cheap) continue;
    const UnitCost& unit = model.units[action.unit];
    const double pass =
        unit.flops_per_token / (action.kind == ActionKind::backward_weights ? 1 : unit.pieces);
    flops += action.kind == ActionKind::forward_backward ? 3 * pass : pass;
    if (action.kind == ActionKind::forward) forward_flops += pass;
  }
  if (micro_batches == 0) return 0;

  const Offload& offload = rank_plan.plan().offload;
  updating.written_bytes -= offload.slots_of(Pool::optimizer) * offload.slot_bytes();  // these trail
  const auto count = static_cast<double>(micro_batches);
  const double spare =
      (flops / rates.flops - activations.seconds(rates) / static_cast<double>(micro_batch_tokens)) / count;
  if (spare <= 0) return std::numeric_limits<double>::infinity();
  return std::max(state.seconds(rates) / spare,
                  forward_flops > 0 ? updating.seconds(rates) * rates.flops * count / forward_flops : 0);
}

}  // namespace strata::offload
