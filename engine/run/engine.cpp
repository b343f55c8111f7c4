#include "engine/run/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"

namespace strata::engine {
namespace {

Routing routing_of(const Model& model, std::span<const double> loads, double terms) {
  Routing routing;
  for (const auto& [layer, experts, first] : model.routers) {
    const std::span counts = loads.subspan(first, experts);
    const double mean = std::reduce(counts.begin(), counts.end()) / static_cast<double>(experts);
    routing.layers.push_back(
        {layer, {counts.begin(), counts.end()}, mean > 0 ? std::ranges::max(counts) / mean : 0});
    routing.loss += loads[first + experts] / terms;
  }
  return routing;
}

}  // namespace

Engine::Engine(Device& device, const Model& model, const planner::CompiledPlan& plan,
               const ProcessGroups& process_groups, const EngineOptions& options,
               const models::ReadParameter& initial_weights, Reporter& reporter)
    : model_(model),
      seed_(options.seed),
      clip_norm_(options.optimizer.clip_norm),
      router_loss_(options.router_loss),
      router_bias_rate_(options.router_bias_rate),
      z_loss_(options.z_loss),
      optimizer_(make_optimizer(options.optimizer)),
      objective_(make_next_token_objective()),
      memory_(device, plan.programs, options.store, options.shared, reporter),
      executor_(device, model, *optimizer_, plan, memory_, process_groups, options.host),
      transfer_(model, plan, memory_) {
  transfer_.initialize(executor_.idle_stream(), initial_weights,
                       {initial_weights, options.quantized, model.tuning.nf4, options.host.threads});
}

StepResult Engine::step(std::span<const Sequence> sequences, double rate,
                        const std::optional<BatchTotals>& totals) {
  const BatchTotals all = totals ? *totals : BatchTotals::of(sequences);
  objective_->weigh(sequences, all, weighing_);
  const int64_t targets = weighing_.target_tokens, tokens = all.tokens;
  // The balancing loss is the mean imbalance over the tokens and the routers.
  const auto terms = static_cast<double>(std::max<int64_t>(tokens * std::ssize(model_.routers), 1));
  transfer_.finish();
  const Results results =
      executor_.run(pending_update_ ? ProgramKind::steady_step : ProgramKind::first_step,
                    with_update({.sequences = sequences,
                                 .most_tokens = totals ? totals->most_tokens : 0,
                                 .token_weights = weighing_.token_weights,
                                 .imbalance_weight = static_cast<float>(router_loss_ / terms),
                                 .z_loss = static_cast<float>(z_loss_)}));

  StepResult result = {.loss = results.loss_sum * weighing_.loss_scale,
                       .target_tokens = targets,
                       .waits = results.waits,
                       .routing = routing_of(model_, results.loads, terms)};
  double square_norm = 0;
  for (int group = 0; group < std::ssize(results.square_norms); ++group) {
    if (!model_.groups[group].spec().counts_tokens) square_norm += results.square_norms[group];
    if (!std::isfinite(results.square_norms[group])) result.spoilt_group = group;
  }
  result.gradient_norm = std::sqrt(square_norm);
  result.skipped = targets == 0 || !std::isfinite(result.loss) || !std::isfinite(result.gradient_norm);
  pending_update_.reset();
  const double clip = clip_norm_ > 0 ? std::min(1.0, clip_norm_ / (result.gradient_norm + 1e-6)) : 1;
  if (!result.skipped) pending_update_ = {++updates_, rate, clip, tokens, router_bias_rate_};
  return result;
}

double Engine::total_loss(std::span<const Sequence> sequences, const std::optional<BatchTotals>& totals) {
  finish_updates();
  return executor_
      .run(ProgramKind::evaluate, {.sequences = sequences, .most_tokens = totals ? totals->most_tokens : 0})
      .loss_sum;
}

std::span<const float> Engine::next_logits(const Sequence& sequence) {
  // A sequence that becomes long turns all its positions by other angles.
  const bool goes_on =
      !cached_.empty() && std::ssize(cached_) != model_.longest_short_document &&
      std::equal(cached_.begin(), cached_.end(), sequence.tokens.begin(), sequence.tokens.end() - 1);
  const Sequence last = {.tokens = {sequence.tokens.back()}, .targets = {kNoTarget}, .lengths = {1}};
  const Arguments arguments = {.sequences = {goes_on ? &last : &sequence, 1},
                               .cached_tokens = goes_on ? std::ssize(cached_) : 0};
  cached_ = sequence.tokens;
  return executor_.run(ProgramKind::predict, arguments).logits;
}

void Engine::read(const WeightRequest& request, const TakeValues& take) {
  STRATA_CHECK(!pending_update_);
  transfer_.read(executor_.idle_stream(), request, take);
}

void Engine::scan(BufferId id, Range elements, const TakeValues& take) {
  STRATA_CHECK(!pending_update_);
  transfer_.scan(executor_.idle_stream(), id, elements, take);
  transfer_.finish();
}

void Engine::finish_updates() {
  if (pending_update_) executor_.run(ProgramKind::drain, with_update({}));
  pending_update_.reset();
  if (!pending_snapshot_) return;
  executor_.idle_stream();
  transfer_.finish();
  executor_.snapshots().take_all(*std::exchange(pending_snapshot_, nullptr));
}

void Engine::restore(checkpoint::Reader& reader) {
  transfer_.restore(executor_.idle_stream(), reader);
  updates_ = reader.manifest().progress.updates;
}

Arguments Engine::with_update(Arguments arguments) {
  arguments.snapshot = std::exchange(pending_snapshot_, nullptr);
  arguments.update = pending_update_.value_or(Update());
  arguments.rounding_key = random_bits(random_key(seed_, "rounding"), updates_);
  return arguments;
}

}  // namespace strata::engine
