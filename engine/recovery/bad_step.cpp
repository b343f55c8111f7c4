#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "engine/recovery/diagnosis.h"

namespace strata::engine {
namespace {

// The first tensor of the group that has such a value among these elements of a buffer, or "".
std::string find_non_finite(Engine& engine, int group, BufferId id, Range elements) {
  int64_t found = -1;
  engine.scan(id, elements, [&](int64_t first, std::span<const float> values) {
    const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
    if (found < 0 && bad != values.end()) found = first + (bad - values.begin());
  });
  const models::ParameterGroup& slab = engine.model().groups[group];
  for (const models::ParameterGroup::Member& member : slab.members()) {
    if (slab.extent_of(member).holds(found)) return member.piece.parameter.name;
  }
  return "";
}

std::string on_rank(const Ranks& ranks, int rank) {
  return ranks.size() == 1 ? "" : ", on " + ranks.describe(rank);
}

std::string find_weight(Engine& engine, const Program& program, Ranks& ranks) {
  std::string own;
  for (int group = 0; own.empty() && group < std::ssize(program.state.groups); ++group) {
    const BufferId id = program.state.groups[group].weights;
    // Records are not floats, and their scales were checked as they were loaded.
    if (id == kNoBuffer || engine.model().groups[group].spec().is_quantized()) continue;
    const std::string name = find_non_finite(engine, group, id, program.buffers[id].elements());
    if (!name.empty())
      own = fmt::format(" The weights of {} are not finite{}.", quote(name), on_rank(ranks, ranks.rank()));
  }
  return ranks.group().first_given(own);
}

// A gradient that has left the device may be anywhere on its way, so then only its group is known.
std::string find_gradient(Engine& engine, const planner::CompiledPlan& plan, int group, Ranks& ranks) {
  const Program& program = plan.programs.front();
  const BufferId id = program.state.groups[group].gradient;
  const Range measured = plan.rank_plan().placement(group).measured;
  const bool can_look = !measured.empty() && !program.buffers[id].is_chunked();
  const std::string name = can_look ? find_non_finite(engine, group, id, measured) : "";
  const std::string found =
      ranks.group().first_given(name.empty() ? "" : quote(name) + on_rank(ranks, ranks.rank()));
  return fmt::format(" The first gradient that is not finite is that of {}.",
                     !found.empty()
                         ? found
                         : quote(engine.model().groups[group].members().front().piece.parameter.name) +
                               ", or of a tensor beside it");
}

// Sums over ranks hide whose loss it was, so the batch is scored again, by halves.
std::string find_sample(Engine& engine, const Plan& plan, Loader& loader, Range batch, const Ranks& ranks) {
  const auto is_bad = [&](Range part) {
    const auto [sequences, totals] = loader.read(part.from(-batch.first));
    return !std::isfinite(engine.total_loss(sequences, totals));
  };
  Range suspects = {0, batch.count};
  while (suspects.count > 1) {
    const Range half = {suspects.first, suspects.count / 2};
    suspects = is_bad(half) ? half : Range{half.end(), suspects.count - half.count};
  }
  if (!is_bad(suspects)) return " Scored again, no sample fails, so the fault may be in the hardware.";
  int micro_batch = 0;
  const std::vector<int64_t> sizes = cut_batch(plan.layout, batch.count, plan.micro_batches);
  for (int64_t end = sizes.front(); end <= suspects.first; end += sizes[micro_batch]) ++micro_batch;
  const Stage& last = plan.layout.stages.back();
  const int rank = last.rank_at(deal_micro_batches(last, plan.micro_batches)[micro_batch], 0);
  return fmt::format(" The first loss that is not finite is that of sample {}{}.",
                     batch.first + suspects.first, plan.layout.rotates() ? "" : on_rank(ranks, rank));
}

}  // namespace

std::string explain_bad_step(Engine& engine, const planner::CompiledPlan& plan, const StepResult& result,
                             Loader& loader, Range batch, Ranks& ranks) {
  std::string text = find_weight(engine, plan.programs.front(), ranks);
  if (result.spoilt_group >= 0) text += find_gradient(engine, plan, result.spoilt_group, ranks);
  if (!std::isfinite(result.loss)) text += find_sample(engine, plan.plan, loader, batch, ranks);
  return text;
}

}  // namespace strata::engine
