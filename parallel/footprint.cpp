#include "parallel/footprint.h"

#include <algorithm>
#include <numeric>

#include "core/tensor.h"
#include "parallel/steady_step.h"
#include "parallel/step_size.h"

namespace strata {
namespace {

struct Method {
  Footprint (*measure)(const Seat&);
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

const Method& careful_method(const Seat& seat) {
  return seat.layout().rank_count() == 1 ? kAlone : kAmongRanks;
}

Footprint of_whole_waves(const Plan& plan, int rank, const StepSize& size, const Method& method) {
  const auto measure = method.measure;
  const std::optional<ShorterSteps> steps = with_shorter_waves(plan, size, method.whole_wave_actions);
  if (!steps) return measure(Seat(plan, rank));
  const Footprint shorter = measure(Seat(steps->shorter, rank));
  Footprint footprint = measure(Seat(steps->longer, rank));
  for (int tier = 0; tier < kTierCount; ++tier)
    footprint.arenas[tier] = steps->extend(shorter.arenas[tier], footprint.arenas[tier]);
  footprint.listing_bytes = steps->extend(shorter.listing_bytes, footprint.listing_bytes);
  return footprint;
}

// Each of the rank's micro-batches has a buffer on the host for the whole step.
void add_batches_beyond(Footprint& footprint, const Plan& built, const Seat& seat) {
  const std::vector<int64_t>& shares = seat.stage().batch_shares;
  const auto own = static_cast<int64_t>(__int128_t{seat.plan().micro_batches - built.micro_batches} *
                                        shares[seat.replica()] /
                                        std::accumulate(shares.begin(), shares.end(), int64_t{0}));
  footprint.arenas[static_cast<int>(Tier::host)] += own * round_up(built.batch_bytes, kArenaAlignmentBytes);
}

Footprint estimate(const Seat& seat, const Method& method) {
  const StepSize size = size_step(seat);
  const auto measure = [&](const Plan& plan) { return of_whole_waves(plan, seat.rank(), size, method); };
  const std::optional<ShorterSteps> steps =
      with_fewer_waves(seat.plan(), size, method.whole_step_actions, method.least_waves);
  if (!steps) return measure(seat.plan());
  Footprint footprint = measure(steps->longer);
  footprint.listing_bytes = steps->extend(measure(steps->shorter).listing_bytes, footprint.listing_bytes);
  add_batches_beyond(footprint, steps->longer, seat);
  return footprint;
}

}  // namespace

bool is_footprint_exact(const Seat& seat) {
  return size_step(seat).actions(seat.plan()) <= careful_method(seat).whole_step_actions;
}

Footprint estimate_footprint(const Seat& seat) {
  return estimate(seat, careful_method(seat));
}

Footprint quick_footprint_of(const Seat& seat) {
  const bool is_short = size_step(seat).actions(seat.plan()) <= kQuick.whole_step_actions;
  return is_short ? footprint_of(seat) : estimate(seat, kQuick);
}

// A large model has thousands of chunks. Their size bears on little but the slots, so this builds the step
// with larger ones, and takes the slots' growth off again.
Footprint rough_footprint_of(const Seat& seat) {
  const StepSize true_size = size_step(seat);
  const Offload& offload = seat.plan().offload;
  Plan coarse = seat.plan();
  coarse.offload.chunk_elements *=
      static_cast<int64_t>(std::max(1.0, (true_size.once + true_size.each_wave) / kActionsOfCoarseChunks));

  const StepSize size = size_step(Seat(coarse, seat.rank()));
  const std::optional<ShorterSteps> steps =
      with_fewer_waves(coarse, size, kRough.whole_step_actions, kRough.least_waves);
  const Plan& built = steps ? steps->shorter : coarse;
  Footprint footprint = of_whole_waves(built, seat.rank(), size, kRough);
  footprint.listing_bytes = static_cast<int64_t>(static_cast<double>(footprint.listing_bytes) *
                                                 true_size.actions(seat.plan()) / size.actions(built));
  add_batches_beyond(footprint, built, seat);

  const int64_t growth = coarse.offload.slot_bytes() - offload.slot_bytes();
  for (int pool = 0; pool < kPoolCount; ++pool)
    footprint.arenas[static_cast<int>(tier_of(static_cast<Pool>(pool)))] -= offload.slots[pool] * growth;
  if (has_state_on_disk(offload))
    footprint.arenas[static_cast<int>(Tier::host)] -= 2 * growth;  // State::disk_cache
  return footprint;
}

}  // namespace strata
