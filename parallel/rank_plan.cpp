#include "parallel/rank_plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/tensor.h"
#include "parallel/scheduler.h"

namespace strata::inline parallel {

StreamKind stream_of(ProcessGroup process_group) {
  if (process_group == ProcessGroup::tensor) return StreamKind::compute;
  if (process_group == ProcessGroup::gather) return StreamKind::gather;
  return process_group == ProcessGroup::world ? StreamKind::exchange : StreamKind::communication;
}

std::vector<int64_t> slab_cuts(const Stage& stage, int tensor_index, const GroupCost& group) {
  const int sharers = group.spec.stays_whole() ? 1 : stage.shard_group;
  const int64_t granule = granule_of(group.spec);
  // Equal shares then give equal shards, which NCCL moves faster.
  const int64_t granules = round_up(divide_up(group.elements, granule), sharers);
  if (sharers == 1) return {0, granules * granule};

  std::vector<int64_t> cuts = {0};
  for (int sharer = 0; sharer < sharers; ++sharer)
    cuts.push_back(cuts.back() + stage.state_shares[sharer * stage.tensor + tensor_index]);
  const int64_t all = cuts.back();
  STRATA_CHECK(all > 0);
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
  int64_t elements = 0;
  for (const Placement& placement : placements_) elements += round_up(placement.saved.count, kPageElements);
  return elements * plan_.optimizer.saved_bytes(plan_.dtype);
}

std::vector<int> RankPlan::members(ProcessGroup process_group) const {
  const Stage& own = stage();
  const auto every = [&](int first, int step, int count) {
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = own.ranks[first + i * step];
    return ranks;
  };
  const int sharer = replica_ % own.shard_group;
  switch (process_group) {
    case ProcessGroup::stage:
      return own.ranks;
    case ProcessGroup::tensor:
      return every(replica_ * own.tensor, 1, own.tensor);
    case ProcessGroup::shard:
    case ProcessGroup::gather:
      if (layout().rotates()) break;
      return every((replica_ - sharer) * own.tensor + tensor_index_, own.tensor, own.shard_group);
    case ProcessGroup::replicate:
      return every(sharer * own.tensor + tensor_index_, own.shard_group * own.tensor, own.copies());
    case ProcessGroup::world:
      break;
  }
  std::vector<int> ranks(layout().rank_count());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace strata::inline parallel
