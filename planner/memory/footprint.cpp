#include "planner/memory/footprint.h"

#include <algorithm>
#include <numeric>

#include "core/tensor.h"
#include "parallel/passes/passes.h"
#include "planner/compile.h"
#include "planner/memory/step_size.h"

namespace strata::planner {
namespace {

struct Method {
  Footprint (*measure)(const RankPlan&);
  double whole_step_actions;
  double whole_wave_actions;  // more, since further waves take no more memory, but longer ones do
  int least_waves;
};

// A program of 16,000 actions is built in a few hundredths of a second. Where ranks wait for each other,
// buffers live longer and leave gaps that take more waves to show.
constexpr Method kAlone = {footprint_of, 16e3, 120e3, 2}, kAmongRanks = {footprint_of, 64e3, 120e3, 2};
constexpr Method kQuick = {footprint_by_steady_step, 4e3, 12e3, 1};
constexpr Method kRough = {footprint_by_steady_step, 200, 3e3, 1};

constexpr double kActionsOfCoarseChunks = 3e3;

bool has_state_on_disk(const Offload& offload) {
  return std::ranges::any_of(offload.groups, [](const Offload::Homes& homes) {
    return homes.weights == Tier::nvme || homes.gradient == Tier::nvme || homes.optimizer == Tier::nvme;
  });
}

const Method& careful_method(const RankPlan& rank_plan) {
  return rank_plan.layout().rank_count() == 1 ? kAlone : kAmongRanks;
}

Footprint of_whole_waves(const Plan& plan, int rank, const StepSize& size, const Method& method) {
  const std::optional<ShorterSteps> steps = with_shorter_waves(plan, size, method.whole_wave_actions);
  if (!steps) return method.measure(RankPlan(plan, rank));
  const Footprint shorter = method.measure(RankPlan(steps->shorter, rank));
  Footprint footprint = method.measure(RankPlan(steps->longer, rank));
  for (int tier = 0; tier < kTierCount; ++tier)
    footprint.arenas[tier] = steps->extend(shorter.arenas[tier], footprint.arenas[tier]);
  footprint.listing_bytes = steps->extend(shorter.listing_bytes, footprint.listing_bytes);
  return footprint;
}

// Each of the rank's micro-batches has a buffer on the host for the whole step.
void add_batches_beyond(Footprint& footprint, const Plan& built, const RankPlan& rank_plan) {
  const std::vector<int64_t>& shares = rank_plan.stage().batch_shares;
  const auto own = static_cast<int64_t>(__int128_t{rank_plan.plan().micro_batches - built.micro_batches} *
                                        shares[rank_plan.replica()] /
                                        std::accumulate(shares.begin(), shares.end(), int64_t{0}));
  footprint.arenas[kOnHost] += own * round_up(built.batch_bytes, kArenaAlignmentBytes);
}

Footprint estimate(const RankPlan& rank_plan, const Method& method) {
  const StepSize size = size_step(rank_plan);
  const auto measure = [&](const Plan& plan) { return of_whole_waves(plan, rank_plan.rank(), size, method); };
  const std::optional<ShorterSteps> steps =
      with_fewer_waves(rank_plan.plan(), size, method.whole_step_actions, method.least_waves);
  if (!steps) return measure(rank_plan.plan());
  Footprint footprint = measure(steps->longer);
  footprint.listing_bytes = steps->extend(measure(steps->shorter).listing_bytes, footprint.listing_bytes);
  add_batches_beyond(footprint, steps->longer, rank_plan);
  return footprint;
}

}  // namespace

Footprint footprint_of(std::span<const Program> programs, int rank) {
  constexpr size_t kBeyondAnAction = 256;  // its waits, its event, and the allocator's records
  size_t bytes = 0;
  for (const Program& program : programs) {
    bytes += program.buffers.size() * sizeof(Buffer);
    for (const Action& action : program.actions)
      bytes += sizeof(Action) + action.bindings.capacity() * sizeof(Binding) + kBeyondAnAction;
  }
  return {charged_bytes(programs, rank), static_cast<int64_t>(bytes)};
}

// One program at a time, which halves the memory that this takes.
Footprint footprint_of(const RankPlan& rank_plan) {
  Footprint all;
  for (const ProgramKind kind : kinds_for(rank_plan.plan().purpose)) {
    const Program program = add_snapshots(lay_out(rank_plan, kind), rank_plan);
    const Footprint own = footprint_of({&program, 1}, rank_plan.rank());
    for (int tier = 0; tier < kTierCount; ++tier)
      all.arenas[tier] = std::max(all.arenas[tier], own.arenas[tier]);
    all.listing_bytes += own.listing_bytes;
  }
  return all;
}

Footprint footprint_by_steady_step(const RankPlan& rank_plan) {
  const Program program = lay_out(rank_plan, ProgramKind::steady_step);
  Footprint footprint = footprint_of({&program, 1}, rank_plan.rank());
  // The first step is about as long, and an evaluation and the drain together half that.
  footprint.listing_bytes = footprint.listing_bytes * 5 / 2;
  return footprint;
}

TierBytes safe_footprint(const RankPlan& rank_plan) {
  Footprint footprint = estimate_footprint(rank_plan);
  if (is_footprint_exact(rank_plan)) return footprint.total();
  for (int64_t& bytes : footprint.arenas) bytes += bytes / 64;
  footprint.listing_bytes += footprint.listing_bytes / 16;
  return footprint.total();
}

bool is_footprint_exact(const RankPlan& rank_plan) {
  return size_step(rank_plan).actions(rank_plan.plan()) <= careful_method(rank_plan).whole_step_actions;
}

Footprint estimate_footprint(const RankPlan& rank_plan) {
  return estimate(rank_plan, careful_method(rank_plan));
}

Footprint quick_footprint_of(const RankPlan& rank_plan) {
  const bool is_short = size_step(rank_plan).actions(rank_plan.plan()) <= kQuick.whole_step_actions;
  return is_short ? footprint_of(rank_plan) : estimate(rank_plan, kQuick);
}

// A large model has thousands of chunks. Their size bears on little but the slots, so this builds the step
// with larger ones, and takes the slots' growth off again.
Footprint rough_footprint_of(const RankPlan& rank_plan) {
  const StepSize true_size = size_step(rank_plan);
  const Offload& offload = rank_plan.plan().offload;
  Plan coarse = rank_plan.plan();
  const int waves = coarse.layout.rotates() ? coarse.layout.stage_count() : 1;  // of the shortest step
  const double moves = true_size.once + waves * (true_size.each_wave + true_size.streaming);
  coarse.offload.chunk_elements *= static_cast<int64_t>(std::max(1.0, moves / kActionsOfCoarseChunks));

  const StepSize size = size_step(RankPlan(coarse, rank_plan.rank()));
  const std::optional<ShorterSteps> steps =
      with_fewer_waves(coarse, size, kRough.whole_step_actions, kRough.least_waves);
  const Plan& built = steps ? steps->shorter : coarse;
  Footprint footprint = of_whole_waves(built, rank_plan.rank(), size, kRough);
  footprint.listing_bytes = static_cast<int64_t>(static_cast<double>(footprint.listing_bytes) *
                                                 true_size.actions(rank_plan.plan()) / size.actions(built));
  add_batches_beyond(footprint, built, rank_plan);

  const int64_t growth = coarse.offload.slot_bytes() - offload.slot_bytes();
  for (int pool = 0; pool < kPoolCount; ++pool)
    footprint.arenas[static_cast<int>(tier_of(static_cast<Pool>(pool)))] -= offload.slots[pool] * growth;
  if (has_state_on_disk(offload)) footprint.arenas[kOnHost] -= 2 * growth;  // State::disk_cache
  return footprint;
}

}  // namespace strata::planner
