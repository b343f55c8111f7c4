#include "parallel/rank_plan.h"

#include <algorithm>

#include "core/compressed_sum.h"
#include "core/error.h"
#include "core/tensor.h"
#include "parallel/scheduler.h"

namespace strata::inline parallel {
namespace {

constexpr int64_t kMostStagingBytes = 32 * kMiB;

bool only_gathers(ProcessGroup process_group) {
  return process_group == ProcessGroup::gather || process_group == ProcessGroup::expert_gather;
}

bool is_for_experts(ProcessGroup process_group) {
  using enum ProcessGroup;
  return process_group == expert || process_group == expert_shard || process_group == expert_replicate ||
         process_group == expert_gather;
}

}  // namespace

StreamKind stream_of(ProcessGroup process_group) {
  if (process_group == ProcessGroup::tensor || process_group == ProcessGroup::expert)
    return StreamKind::compute;
  if (only_gathers(process_group)) return StreamKind::gather;
  return process_group == ProcessGroup::world ? StreamKind::exchange : StreamKind::communication;
}

Places places_of(ProcessGroup process_group, const Stage& stage, int place) {
  // Every `step`-th replica, within the rank's run of `span` of them.
  const auto replicas = [&](int step, int span) {
    const int replica = place / stage.tensor, first = replica / span * span + replica % step;
    return Places{first * stage.tensor + place % stage.tensor, step * stage.tensor, span / step};
  };
  switch (process_group) {
    case ProcessGroup::tensor:
      return {place / stage.tensor * stage.tensor, 1, stage.tensor};
    case ProcessGroup::shard:
    case ProcessGroup::gather:
      return replicas(1, stage.shard_group);
    case ProcessGroup::replicate:
      return replicas(stage.shard_group, stage.replicas());
    case ProcessGroup::expert:
      return replicas(1, stage.expert);
    case ProcessGroup::expert_shard:
    case ProcessGroup::expert_gather:
      return replicas(stage.expert, stage.expert_span());
    case ProcessGroup::expert_replicate:
      return replicas(stage.expert_span(), stage.replicas());
    case ProcessGroup::stage:
    case ProcessGroup::world:
      break;
  }
  return {.count = static_cast<int>(stage.ranks.size())};
}

ProcessGroup sharers_of(const GroupSpec& spec, const Stage& stage) {
  return spec.holds_experts() && stage.expert > 1 ? ProcessGroup::expert_shard : ProcessGroup::shard;
}

// One sum over all ranks of the stage keeps the norms' weights equal to the bit on each.
ProcessGroup copies_of(const GroupSpec& spec, const Stage& stage) {
  if (spec.summed_over.tensor) return ProcessGroup::stage;
  return spec.holds_experts() && stage.expert > 1 ? ProcessGroup::expert_replicate : ProcessGroup::replicate;
}

std::vector<int64_t> slab_cuts(const Stage& stage, int place, const GroupCost& group,
                               const OptimizerState& state) {
  const Places places = places_of(sharers_of(group.spec, stage), stage, place);
  const int sharers = group.spec.stays_whole() ? 1 : places.count;
  const int64_t granule = granule_of(group.spec, state);
  // Equal shares then give equal shards, which NCCL moves faster.
  const int64_t granules = round_up(divide_up(group.elements_of(place / stage.tensor), granule), sharers);
  if (sharers == 1) return {0, granules * granule};

  std::vector<int64_t> cuts = {0};
  for (int sharer = 0; sharer < sharers; ++sharer)
    cuts.push_back(cuts.back() + stage.state_shares[places.at(sharer) % (stage.shard_group * stage.tensor)]);
  // Ranks without a share must still hold the experts that no other has.
  if (cuts.back() == 0) std::iota(cuts.begin(), cuts.end(), 0);
  const int64_t all = cuts.back();
  for (int64_t& cut : cuts) cut = static_cast<int64_t>(__int128_t{granules} * cut / all) * granule;
  return cuts;
}

Range tied_elements(const Stage& stage, int tensor_index, const ModelCost& model) {
  Range rows = part_of(model.vocabulary_size, stage.tensor, tensor_index);
  if (!model.tied_tokens.empty()) rows = places_of(rows, model.tied_tokens);
  return {rows.first * model.width, rows.count * model.width};
}

RankPlan::RankPlan(const Plan& plan, int rank) : plan_(plan), placements_(plan.group_count()) {
  for (int number = 0; number < layout().stage_count() && stage_number_ < 0; ++number) {
    const Stage& candidate = layout().stages[number];
    const auto found = std::find(candidate.ranks.begin(), candidate.ranks.end(), rank);
    if (found == candidate.ranks.end()) continue;
    stage_number_ = number;
    replica_ = static_cast<int>(found - candidate.ranks.begin()) / candidate.tensor;
    tensor_index_ = static_cast<int>(found - candidate.ranks.begin()) % candidate.tensor;
  }
  STRATA_CHECK(stage_number_ >= 0);

  const Scheduler& scheduler = scheduler_of(layout());
  runs_ = scheduler.units_of(plan, stage_number_);
  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    if (!runs_[unit]) continue;
    for (const int group : model().units[unit].groups) placements_[group] = scheduler.place(*this, group);
  }
}

int64_t RankPlan::saved_bytes() const {
  double bytes = 0;
  for (int group = 0; group < plan_.group_count(); ++group) {
    bytes += static_cast<double>(round_up(placement(group).saved.count, kPageElements)) *
             plan_.optimizer.saved_bytes(plan_.dtype, model().groups[group].spec);
  }
  return static_cast<int64_t>(bytes);
}

bool RankPlan::compresses(int group, ProcessGroup process_group) const {
  const Placement& placement = placements_[group];
  if (plan_.transport == Transport::fp32 || placement.elements == 0 || placement.frozen ||
      model().groups[group].spec.stays_whole())
    return false;
  if (process_group != placement.sharers && (process_group != placement.copies || placement.shard.empty()))
    return false;
  const Places places = places_of(process_group, stage(), place());
  for (int member = 0; member < places.count; ++member) {
    if (plan_.nodes[stage().ranks[places.at(member)]] != plan_.nodes[rank()]) return true;
  }
  return false;
}

bool RankPlan::compresses(ProcessGroup process_group) const {
  for (int group = 0; group < plan_.group_count(); ++group) {
    if (compresses(group, process_group)) return true;
  }
  return false;
}

int64_t RankPlan::staging_bytes() const {
  bool is_needed = false;
  for (int group = 0; group < plan_.group_count() && !is_needed; ++group)
    is_needed = compresses(group, placements_[group].sharers) || compresses(group, placements_[group].copies);
  if (!is_needed) return 0;
  int64_t largest = 0;
  for (const GroupCost& group : model().groups)
    largest = std::max(largest, group.spec.frozen ? 0 : group.elements);
  return std::max(std::min(largest * size_of(DType::f32), kMostStagingBytes),
                  CompressedSum::least_staging_bytes(stage().replicas()));
}

bool RankPlan::uses(ProcessGroup process_group) const {
  if (is_for_experts(process_group) && stage().expert == 1) return false;
  return !only_gathers(process_group) || gather_group(ProcessGroup::shard) == ProcessGroup::gather;
}

std::vector<int> RankPlan::members(ProcessGroup process_group) const {
  const bool shards = process_group == ProcessGroup::shard || process_group == ProcessGroup::gather;
  const bool is_world = process_group == ProcessGroup::world || (shards && layout().rotates());
  const Places places =
      is_world ? Places{.count = layout().rank_count()} : places_of(process_group, stage(), place());
  std::vector<int> ranks(places.count);
  for (int member = 0; member < places.count; ++member)
    ranks[member] = is_world ? member : stage().ranks[places.at(member)];
  return ranks;
}

}  // namespace strata::inline parallel
