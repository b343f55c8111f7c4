#include "offload/fill_tiers.h"

#include <algorithm>
#include <bit>

#include "core/tensor.h"

namespace strata::offload {
namespace {

constexpr int kFullDepth = 8;

// Large enough for a disk and a link to reach their speed, small against the model, and at most some
// thousands.
int64_t chunk_elements_for(uint64_t elements) {
  const uint64_t usual = std::clamp<uint64_t>(std::bit_ceil(elements / 128), 1 << 10, 1 << 22);
  return static_cast<int64_t>(std::max(usual, std::bit_floor(elements / 4096)));
}

// A small model's activations can be far larger than its state. A micro-batch's make a few hundred chunks,
// unless chunks of the usual size make more.
int64_t chunk_elements_for_activations(const Plan& plan) {
  if (plan.purpose != Purpose::train) return 0;
  uint64_t bytes = 0;
  for (const UnitCost& unit : plan.models.front().units) bytes += unit.output_bytes;
  return static_cast<int64_t>(std::min<uint64_t>(std::bit_floor(bytes / sizeof(float) / 32), 1 << 22));
}

// The things of one rank that have a tier. Of those that are open, the first few are on the device, the next
// few on the host, and the rest on NVMe.
class Candidates {
 public:
  Candidates(const Plan& plan, int rank, const TierWishes& wishes) : rank_plan_(plan, rank), wishes_(wishes) {
    int64_t elements = 0;
    for (int group = 0; group < plan.group_count(); ++group) {
      const Placement& placement = rank_plan_.placement(group);
      if (placement.elements == 0 || rank_plan_.model().groups[group].spec.stays_whole()) continue;
      groups_.push_back(group);
      // Ranks must cut what they share alike. A rank with a small shard may still hold whole weights.
      elements += placement.shares_weights ? placement.elements / plan.layout.rank_count()
                                           : std::max(placement.weights.count, placement.gradient.count);
    }
    chunk_elements_ = chunk_elements_for(elements);
    if (wishes.activations != Tier::device)
      chunk_elements_ = std::max(chunk_elements_, chunk_elements_for_activations(plan));
  }

  int open_count() const {
    int count = 0;
    place([&] { return ++count, Tier::device; });
    return count;
  }

  // `depth` scales the slots, from 0 to kFullDepth.
  Offload make(int on_device, int in_memory, int depth, bool holds_experts) const {
    int number = -1;
    Offload offload = place([&] {
      return ++number < on_device ? Tier::device : number < in_memory ? Tier::host : Tier::nvme;
    });
    offload.chunk_elements = chunk_elements_;
    offload.holds_experts = holds_experts;
    offload.prefetches_experts = holds_experts && depth == kFullDepth;
    add_slots(offload, depth);
    return offload;
  }

 private:
  template <typename NextOpen>
  Offload place(const NextOpen& next_open) const {
    const Plan& plan = rank_plan_.plan();
    const auto tier = [&](const std::optional<Tier>& wish) { return wish ? *wish : next_open(); };
    Offload offload = plan.offload;
    offload.groups.assign(plan.group_count(), {});
    offload.activations.assign(plan.unit_count(), Tier::device);
    for (const int group : groups_) offload.groups[group].weights = tier(wishes_.weights);
    for (int group = 0; group < plan.group_count(); ++group) {
      if (rank_plan_.placement(group).shares_weights)
        offload.groups[group].weights = Tier::host;  // norms too
    }
    if (plan.purpose != Purpose::train) return offload;

    // The first groups are the first that an update needs, and the last units' activations the first to
    // return.
    for (const int group : groups_) {
      if (!rank_plan_.placement(group).frozen) offload.groups[group].gradient = tier(wishes_.gradients);
    }
    for (int unit = plan.unit_count() - 2; unit >= 0; --unit) {
      if (rank_plan_.runs(unit) || rank_plan_.runs(unit + 1))
        offload.activations[unit] = tier(wishes_.activations);
    }
    for (const int group : groups_) {
      if (rank_plan_.placement(group).updates()) offload.groups[group].optimizer = tier(wishes_.optimizer);
    }
    return offload;
  }

  void add_slots(Offload& offload, int depth) const {
    offload.slots = {};
    const auto want = [&](Pool pool, int64_t least, int64_t most) {
      offload.slots[static_cast<int>(pool)] = static_cast<int>(std::max(least, most * depth / kFullDepth));
    };
    int64_t optimizer_chunks = 0;
    for (const int group : groups_) {
      const auto [weights, gradient, optimizer] = offload.groups[group];
      const bool host_updates = optimizer != Tier::device && offload.host_update_share > 0;
      const bool device_updates =
          offload.groups[group] != Offload::Homes() && rank_plan_.plan().purpose == Purpose::train &&
          !rank_plan_.placement(group).frozen && (optimizer == Tier::device || offload.host_update_share < 1);
      const auto passes = [&](Tier home) {
        return home == Tier::nvme || (home == Tier::device && host_updates);
      };
      if (passes(weights) || passes(gradient)) want(Pool::state, 4, 24);
      if (device_updates) want(Pool::device_update, 8, 12);
      if (optimizer == Tier::nvme)
        optimizer_chunks += divide_up(rank_plan_.placement(group).shard.count, chunk_elements_);
    }
    // With slots for one buffer of each chunk of the optimizer state, the disk has work for
    // the whole step.
    if (optimizer_chunks > 0)
      want(Pool::optimizer, 6, std::min(optimizer_chunks, kMostSlotBytes / offload.slot_bytes()));
    if (std::ranges::count(offload.activations, Tier::nvme) > 0) want(Pool::activations, 4, 24);
  }

  static constexpr int64_t kMostSlotBytes = int64_t{16} << 30;

  RankPlan rank_plan_;
  TierWishes wishes_;
  std::vector<int> groups_;
  int64_t chunk_elements_ = 0;
};

// The largest of [least, most] that fits, or `least`. More nearly always takes more; the result fits either
// way.
template <typename Fits>
int most_that_fit(int least, int most, const Fits& fits) {
  if (least == most || fits(most)) return most;
  while (most - least > 1) {
    const int middle = (least + most) / 2;
    (fits(middle) ? least : most) = middle;
  }
  return least;
}

}  // namespace

bool MemoryLimit::holds(const TierBytes& arenas) const {
  const auto [device, host, nvme] = arenas;
  return device <= device_bytes && host + (shared ? device : 0) <= host_bytes;
}

bool moves_experts(const RankPlan& rank_plan) {
  const ModelCost& model = rank_plan.model();
  for (int group = 0; group < std::ssize(model.groups); ++group) {
    const Offload::Homes homes = rank_plan.plan().offload.homes_of(group);
    if (model.groups[group].spec.piece > 0 &&
        (homes.weights != Tier::device || homes.gradient != Tier::device))
      return true;
  }
  return false;
}

bool holds_experts_within(const MemoryLimit& limit, Plan plan, int rank, const FootprintOf& footprint_of) {
  plan.offload.holds_experts = true;
  const RankPlan rank_plan(plan, rank);
  return moves_experts(rank_plan) && limit.holds(footprint_of(rank_plan));
}

Offload leanest_offload(const Plan& plan, int rank, const TierWishes& wishes) {
  return Candidates(plan, rank, wishes).make(0, 0, 0, false);
}

Offload fill_tiers(Plan plan, int rank, const TierWishes& wishes, const MemoryLimit& limit,
                   const FootprintOf& footprint_of) {
  const Candidates candidates(plan, rank, wishes);
  plan.offload = candidates.make(0, 0, 0, false);
  const bool holds = holds_experts_within(limit, plan, rank, footprint_of);
  const auto fits = [&](int on_device, int in_memory, int depth) {
    plan.offload = candidates.make(on_device, in_memory, depth, holds);
    return limit.holds(footprint_of(RankPlan(plan, rank)));
  };
  const int open = candidates.open_count();
  const int depth = most_that_fit(0, kFullDepth, [&](int each) { return fits(0, 0, each); });
  const int on_device = most_that_fit(0, open, [&](int count) { return fits(count, count, depth); });
  const int in_memory =
      most_that_fit(on_device, open, [&](int count) { return fits(on_device, count, depth); });
  return candidates.make(on_device, in_memory, depth, holds);
}

}  // namespace strata::offload
