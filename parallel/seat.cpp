#include "parallel/seat.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/tensor.h"

namespace strata {
namespace {

constexpr int64_t kGranule = 16;  // elements; cuts fall on multiples of it, which keeps kernels aligned

constexpr int64_t kPageElements = 2048;  // in any dtype, so that a checkpoint is written straight from memory

Range granules_of(Range range, int64_t granule, int parts, int index) {
  const Range part = part_of(divide_up(range.count, granule), parts, index);
  return overlap({range.first + part.first * granule, part.count * granule}, range);
}

}  // namespace

StreamKind stream_of(Team team) {
  if (team == Team::tensor) return StreamKind::compute;
  return team == Team::everyone ? StreamKind::exchange : StreamKind::communication;
}

std::vector<int64_t> slab_cuts(const Stage& stage, int tensor_index, const GroupCost& group) {
  const int sharers = group.kind == GroupKind::norms ? 1 : stage.shard_group;
  // Equal shares then give equal shards, which NCCL moves faster.
  const int64_t granules = round_up(divide_up(group.elements, kGranule), sharers);
  if (sharers == 1) return {0, granules * kGranule};

  std::vector<int64_t> cuts = {0};
  for (int sharer = 0; sharer < sharers; ++sharer)
    cuts.push_back(cuts.back() + stage.state_shares[sharer * stage.tensor + tensor_index]);
  const int64_t all = cuts.back();
  STRATA_CHECK(all > 0);
  for (int64_t& cut : cuts) cut = static_cast<int64_t>(__int128_t{granules} * cut / all) * kGranule;
  return cuts;
}

Range tied_elements(const Stage& stage, int tensor_index, const ModelCost& model) {
  Range rows = part_of(model.vocabulary_size, stage.tensor, tensor_index);
  if (!model.tied_tokens.empty()) rows = places_of(rows, model.tied_tokens);
  return {rows.first * model.width, rows.count * model.width};
}

Seat::Seat(const Plan& plan, int rank)
    : plan_(plan), runs_(plan.unit_count()), placements_(plan.group_count()) {
  for (int number = 0; number < layout().stage_count() && stage_number_ < 0; ++number) {
    const Stage& candidate = layout().stages[number];
    const auto found = std::find(candidate.ranks.begin(), candidate.ranks.end(), rank);
    if (found == candidate.ranks.end()) continue;
    stage_number_ = number;
    replica_ = static_cast<int>(found - candidate.ranks.begin()) / candidate.tensor;
    tensor_index_ = static_cast<int>(found - candidate.ranks.begin()) % candidate.tensor;
  }
  STRATA_CHECK(stage_number_ >= 0);

  if (layout().rotates()) {
    runs_.flip();
    for (int group = 0; group < plan.group_count(); ++group) placements_[group] = place_with_owner(group);
    return;
  }
  for (int segment = stage_number_; segment < layout().segment_count(); segment += layout().stage_count()) {
    for (int unit = layout().segments[segment].first_unit; unit < layout().segments[segment].end_unit;
         ++unit) {
      runs_[unit] = true;
      for (const int group : model().units[unit].groups) placements_[group] = place(group);
    }
  }
}

Placement Seat::place(int group) const {
  const GroupCost& cost = model().groups[group];
  const std::vector<int64_t> cuts = slab_cuts(stage(), tensor_index_, cost);
  Placement placement = {.elements = cuts.back()};
  for (size_t i = 1; i < cuts.size(); ++i) placement.shards.push_back(cuts[i] - cuts[i - 1]);
  const size_t sharer = replica_ % placement.shards.size();
  const Range whole = {0, placement.elements};
  placement.shard = {cuts[sharer], placement.shards[sharer]};
  placement.gathers_weights = placement.sharded() && layout().shards_weights;
  placement.frozen = cost.frozen;
  placement.scatters_gradient = !cost.frozen && placement.sharded() && layout().shards_gradients;
  placement.weights = placement.gathers_weights ? placement.shard : whole;
  if (!cost.frozen) placement.gradient = placement.scatters_gradient ? placement.shard : whole;
  if (group == model().tied_group && layout().stage_count() > 1)
    placement.tie = stage_number_ == 0 ? Placement::Tie::lends : Placement::Tie::borrows;

  // One sum over all ranks of the stage keeps the norms' weights equal to the bit on each.
  const bool norms = cost.kind == GroupKind::norms;
  const int copies = norms ? static_cast<int>(stage().ranks.size()) : stage().copies();
  placement.copy = norms ? replica_ * stage().tensor + tensor_index_ : replica_ / stage().shard_group;
  placement.copies = norms ? Team::stage : Team::copies;
  placement.has_copies = copies > 1;
  if (!placement.updates()) return placement;
  placement.measured = granules_of(placement.shard, kGranule, copies, placement.copy);
  placement.saved = granules_of(placement.shard, kPageElements, copies, placement.copy);
  return placement;
}

Placement Seat::place_with_owner(int group) const {
  const Range whole = {0, slab_cuts(stage(), 0, model().groups[group]).back()};
  const Range owned = layout().owners.at(group) == rank() ? whole : Range();
  const bool frozen = model().groups[group].frozen;
  const Range trained = frozen ? Range() : owned;
  return {.elements = whole.count,
          .shards = {whole.count},
          .shard = owned,
          .weights = whole,
          .gradient = trained,
          .shares_weights = true,
          .measured = trained,
          .saved = trained,
          .frozen = frozen};
}

int64_t Seat::saved_bytes() const {
  const DType master = plan_.optimizer_dtype == DType::f32 ? DType::f32 : plan_.dtype;
  int64_t elements = 0;
  for (const Placement& placement : placements_) elements += round_up(placement.saved.count, kPageElements);
  return elements * (size_of(master) + 2 * size_of(plan_.optimizer_dtype));
}

std::vector<int> Seat::members(Team team) const {
  const Stage& own = stage();
  const auto every = [&](int first, int step, int count) {
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = own.ranks[first + i * step];
    return ranks;
  };
  const int sharer = replica_ % own.shard_group;
  switch (team) {
    case Team::stage:
      return own.ranks;
    case Team::tensor:
      return every(replica_ * own.tensor, 1, own.tensor);
    case Team::sharers:
      if (layout().rotates()) break;
      return every((replica_ - sharer) * own.tensor + tensor_index_, own.tensor, own.shard_group);
    case Team::copies:
      return every(sharer * own.tensor + tensor_index_, own.shard_group * own.tensor, own.copies());
    case Team::everyone:
      break;
  }
  std::vector<int> ranks(layout().rank_count());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace strata
