#include "planner/memory/step_size.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/tensor.h"
#include "offload/fill_tiers.h"

namespace strata::planner {
namespace {

// A unit's passes with a recomputation; a micro-batch's staging and loading; a group's gathers and reduction.
constexpr double kCallsOfUnit = 4, kMovesOfBatch = 2, kCollectivesOfGroup = 3;
constexpr double kCallsOfPiece = 3;  // for each further one

// A schedule holds each micro-batch's times in each segment, and this many of those weigh as one action.
constexpr double kTimesInAnAction = 32;

// Shorter waves no longer show what a wave holds for each of its turns.
constexpr int kShortestWave = 2;

// Cutting waves costs accuracy, which is not given up for a smaller factor than this.
constexpr double kLeastSaving = 1.25;

// Of one chunk's way to the device, or back.
double moves_from(Tier home) {
  return home == Tier::device ? 0 : home == Tier::host ? 1 : 2;
}

// On the stage whose busiest replica has the most to do.
double micro_batches_in_turn(const Layout& layout) {
  double least = HUGE_VAL;
  for (const Stage& stage : layout.stages) {
    const double all = std::accumulate(stage.batch_shares.begin(), stage.batch_shares.end(), 0.0);
    least = std::min(least, all / static_cast<double>(std::ranges::max(stage.batch_shares)));
  }
  return least;
}

double turns_in_step(const Plan& plan) {
  return std::ceil(plan.micro_batches / micro_batches_in_turn(plan.layout));
}

int turns_in_wave(const Layout& layout) {
  return layout.has_waves() ? layout.wave : 1;
}

// The turns over which a tied embedding's gradients are kept.
int turns_in_tie_period(const Plan& plan) {
  return plan.models.front().tied_group >= 0 && delays_tied_gradient(plan.layout) ? plan.tie_period : 1;
}

// Until the replica with the least share has had one micro-batch.
int64_t turns_to_reach_all(const Layout& layout) {
  int64_t turns = 1;
  for (const Stage& stage : layout.stages) {
    const int64_t most = std::ranges::max(stage.batch_shares);
    for (const int64_t share : stage.batch_shares)
      turns = std::max(turns, share > 0 ? divide_up(most, share) : 1);
  }
  return turns;
}

Plan with_turns(Plan plan, int64_t turns) {
  const double count = static_cast<double>(turns) * micro_batches_in_turn(plan.layout);
  plan.micro_batches = static_cast<int>(std::min<double>(plan.micro_batches, count + 1e-6));
  return plan;
}

}  // namespace

StepSize& StepSize::operator+=(const StepSize& other) {
  once += other.once;
  each_wave += other.each_wave;
  each_turn += other.each_turn;
  streaming += other.streaming;
  return *this;
}

double StepSize::actions(const Plan& plan) const {
  const double turns = turns_in_step(plan);
  return once + each_wave * std::ceil(turns / turns_in_wave(plan.layout)) + each_turn * turns;
}

StepSize size_step(const RankPlan& rank_plan) {
  const Plan& plan = rank_plan.plan();
  const Layout& layout = plan.layout;
  const Offload& offload = plan.offload;
  const bool streams = !offload.holds_experts && offload::moves_experts(rank_plan);
  const bool recomputes = std::ranges::count(plan.recompute, Recompute::full) > 0;
  StepSize size;
  for (int group = 0; group < plan.group_count(); ++group) {
    const Placement& placement = rank_plan.placement(group);
    const Offload::Homes homes = offload.homes_of(group);
    const auto chunks = [&](Range range) {
      return static_cast<double>(divide_up(range.count, offload.chunk_elements));
    };
    // Weights come for both passes, and a gradient comes and goes.
    const double weights = moves_from(homes.weights), gradient = moves_from(homes.gradient);
    const double moves = 2 * (weights * chunks(placement.weights) + gradient * chunks(placement.gradient));
    if (streams && rank_plan.model().groups[group].spec.holds_experts()) {
      size.streaming += moves + (recomputes ? weights * chunks(placement.weights) : 0);
    } else {
      size.each_wave += moves;
    }
    if (placement.scatters_gradient || placement.gathers_weights) size.each_wave += kCollectivesOfGroup;
    if (!placement.updates()) continue;
    // The master weights and the optimizer's tensors come and go.
    size.once += kCollectivesOfGroup;
    if (homes != Offload::Homes())
      size.once += chunks(placement.shard) * (1 + weights + gradient +
                                              2.0 * static_cast<double>(1 + plan.optimizer.tensors.size()) *
                                                  moves_from(homes.optimizer));
  }

  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    if (!rank_plan.runs(unit)) continue;
    const UnitCost& cost = rank_plan.model().units[unit];
    const auto chunks = [&](int64_t bytes) {
      return static_cast<double>(divide_up(bytes, offload.slot_bytes()));
    };
    // The output and its gradient, and what the backward pass does not compute again.
    const double spilled = 2 * chunks(cost.output_bytes) +
                           (plan.recompute[unit] == Recompute::full ? 0 : chunks(cost.kept_bytes)) +
                           (plan.recompute[unit] == Recompute::none ? chunks(cost.cheap_bytes) : 0);
    size.each_turn += kCallsOfUnit + kCallsOfPiece * (cost.pieces - 1) +
                      2 * moves_from(offload.activations_of(unit)) * spilled;
  }
  size.each_turn += size.streaming;
  if (layout.rotates()) {
    size.each_wave /= layout.stage_count();
    size.each_turn /= layout.stage_count();
    size.streaming /= layout.stage_count();
  }
  const double segments = layout.segment_count();
  const double transfers = layout.stage_count() > 1 ? 4 * segments / layout.stage_count() : 0;
  size.each_turn += kMovesOfBatch + transfers + segments * micro_batches_in_turn(layout) / kTimesInAnAction;
  return size;
}

std::optional<ShorterSteps> with_fewer_waves(const Plan& plan, const StepSize& size, double most_actions,
                                             int least_waves) {
  if (size.actions(plan) <= most_actions) return {};
  const Layout& layout = plan.layout;

  // The turns after which the order repeats. These two orders go round all stages.
  const bool has_rounds = layout.rotates() || layout.order == Order::interleaved;
  int64_t period = int64_t{turns_in_wave(layout)} * (has_rounds ? layout.stage_count() : 1);
  // A turn of the stage with the most replicas takes several of those that are counted here.
  int64_t even_turns = 1, widest_turn = 1;
  for (const Stage& stage : layout.stages) {
    const auto turns = std::llround(std::reduce(stage.batch_shares.begin(), stage.batch_shares.end(), 0.0) /
                                    micro_batches_in_turn(layout));
    even_turns = std::max<int64_t>(even_turns, turns);
    widest_turn = std::max<int64_t>(widest_turn, turns / std::ranges::max(stage.batch_shares));
  }
  const int64_t filling = layout.has_waves() ? 1 : widest_turn * (2 * layout.stage_count() + 1);
  const int64_t least = std::max({least_waves * std::max<int64_t>(period, turns_in_tie_period(plan)), filling,
                                  turns_to_reach_all(layout)});
  period = std::lcm(period, widest_turn);

  // Uneven shares are met only over several turns, so take as many of those as can be afforded.
  for (; even_turns > 1; even_turns /= 2) {
    const int64_t longer = std::lcm(period, even_turns);
    if (size.actions(with_turns(plan, round_up(least, longer) + longer)) > most_actions) continue;
    period = longer;
    break;
  }

  // Whole periods are left out, so both end as the plan does: a short last wave can take the most memory.
  const double micro_batches = static_cast<double>(period) * micro_batches_in_turn(layout);
  const auto all = static_cast<int64_t>(plan.micro_batches / micro_batches + 1e-6);
  const auto with_periods = [&](int64_t count) {
    Plan cut = plan;
    cut.micro_batches -= static_cast<int>(std::lround(static_cast<double>(all - count) * micro_batches));
    return cut;
  };
  // The further apart they are, the less does a step's start or end pass for what a period costs.
  const auto affordable = static_cast<int64_t>(static_cast<double>(all) * (most_actions - size.once) /
                                               (size.actions(plan) - size.once));
  const int64_t fewest = divide_up(least, period), longer = std::max(fewest + 1, affordable);
  if (longer >= all) return {};
  ShorterSteps steps = {with_periods(std::max(fewest, longer / 2)), with_periods(longer)};
  steps.reach = static_cast<double>(plan.micro_batches - steps.longer.micro_batches) /
                (steps.longer.micro_batches - steps.shorter.micro_batches);
  return steps;
}

std::optional<ShorterSteps> with_shorter_waves(const Plan& plan, const StepSize& size, double most_actions) {
  const double turns = turns_in_step(plan);
  const int span = static_cast<int>(
      std::min<double>(turns, std::max(turns_in_wave(plan.layout), turns_in_tie_period(plan))));
  const auto with_span = [&](int own) {
    const auto scaled = [&](auto count) { return std::max(1, static_cast<int>(1.0 * count * own / span)); };
    Plan cut = with_turns(plan, scaled(turns));
    cut.layout.wave = scaled(plan.layout.wave);
    cut.tie_period = scaled(plan.tie_period);
    return cut;
  };
  const int64_t shortest = kShortestWave * turns_to_reach_all(plan.layout);
  // What a step has once, or for each wave, does not shrink.
  const int least = static_cast<int>(std::min<int64_t>(span, 2 * shortest));
  most_actions = std::max(most_actions, kLeastSaving * size.actions(with_span(least)));
  int longer = span;
  while (longer / 4 >= shortest && size.actions(with_span(longer)) > most_actions) longer /= 2;
  if (longer == span) return {};
  const int shorter = longer / 2;
  return ShorterSteps{with_span(shorter), with_span(longer),
                      static_cast<double>(span - longer) / (longer - shorter)};
}

double least_actions(const Plan& plan, const StepSize& size) {
  const std::optional<ShorterSteps> fewer = with_fewer_waves(plan, size, 0, 1);
  const Plan& cut = fewer ? fewer->longer : plan;
  const std::optional<ShorterSteps> shorter = with_shorter_waves(cut, size, 0);
  return size.actions(shorter ? shorter->longer : cut);
}

}  // namespace strata::planner
