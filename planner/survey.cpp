#include "planner/survey.h"

#include <map>

#include "models/dry_run.h"
#include "planner/memory/linear_footprint.h"
#include "planner/simulator/cohorts.h"

namespace strata::planner {
namespace {

// Filling the tiers leaves about this part of the device spare, before it lets experts stay.
constexpr int64_t kSparePart = 48;

}  // namespace

std::vector<TierBytes> Survey::footprints(const Problem& problem, const Choice& choice, Extent extent) const {
  const offload::TierWishes tiers = problem.tiers_for(choice.settings);
  if (problem.fewest_experts > 0 && extent != Extent::state &&
      (tiers.weights != Tier::device || tiers.gradients != Tier::device)) {
    std::vector<TierBytes> held = footprints(problem, choice, extent, /*holds_experts=*/true);
    if (!may_stream_) {
      for (TierBytes& bytes : held) bytes[kOnDevice] += bytes[kOnDevice] / kSparePart;
      return held;
    }
    const auto lacks_memory = [](const Usage& usage) {
      return usage.is_short_of(Tier::device) ||
             (usage.limits.shares_host_memory && usage.is_short_of(Tier::host));
    };
    const MemoryLimits all = limits(problem, choice);
    if (!all.on_any_rank(std::ranges::any_of(all.usages(held), lacks_memory))) return held;
  }
  return footprints(problem, choice, extent, /*holds_experts=*/false);
}

std::vector<TierBytes> Survey::footprints(const Problem& problem, const Choice& choice, Extent extent,
                                          bool holds_experts) const {
  CompiledPlan draft = problem.draft(choice);
  Plan& plan = draft.plan;
  const std::vector<Worker> workers = problem.workers_of(choice);
  const auto of_rank = [&](int rank) {
    plan.offload = offload::leanest_offload(plan, rank, problem.tiers_for(choice.settings));
    plan.offload.holds_experts = holds_experts;
    const RankPlan rank_plan(plan, rank);
    if (extent == Extent::with_scratch) {
      plan.scratch_bytes =
          device_ == nullptr
              ? problem.scratch_bytes(workers[rank], draft, rank_plan.stage())
              : most_scratch_bytes(
                    problem.share_of(Split::of(rank_plan.stage(), plan.layout, rank_plan.replica())),
                    draft.shape, plan.purpose == Purpose::train, *device_);
    }
    TierBytes bytes = extent == Extent::state ? LinearFootprint::of_state(rank_plan)
                                              : estimate_footprint(rank_plan).total();
    bytes[kOnHost] += problem.other_host_bytes(rank_plan);
    return bytes;
  };
  if (free_) return {of_rank(free_->running->rank())};

  // The first of a stage's ranks with the same shares and the same card has the most to do.
  std::vector<TierBytes> all(workers.size());
  for (int number = 0; number < plan.layout.stage_count(); ++number) {
    const Stage& stage = plan.layout.stages[number];
    std::map<std::array<int64_t, 4>, TierBytes> alike;
    for (size_t place = 0; place < stage.ranks.size(); ++place) {
      const int rank = stage.ranks[place], replica = static_cast<int>(place) / stage.tensor;
      const auto [entry, is_new] = alike.try_emplace(
          {stage.batch_shares[replica], elements_of_experts(plan.models[number], stage, replica),
           stage.state_shares[place % stage.state_shares.size()], workers[rank].card->threads});
      if (is_new) entry->second = of_rank(rank);
      all[rank] = entry->second;
    }
  }
  return all;
}

Usage Survey::usage(const Problem& problem, const Choice& choice, std::span<const TierBytes> leanest,
                    Extent extent) const {
  // With nothing offloaded by choice, what is still on disk is there because a key says so.
  std::vector<TierBytes> pinned;
  if (problem.must_offload) {
    Choice by_keys = choice;
    by_keys.settings.offloading = Offloading::none;
    const Extent needed = problem.job.offload.activations == Tier::nvme ? Extent::programs : Extent::state;
    pinned = footprints(problem, by_keys, std::min(extent, needed));
  }
  return limits(problem, choice).fullest_once_filled(leanest, pinned);
}

bool Survey::lacks_device(const Problem& problem, const Choice& choice) const {
  const auto has_limit = [](const RankLimits& rank) { return rank.allowed[kOnDevice] < INT64_MAX; };
  const MemoryLimits all = limits(problem, choice);
  return all.on_any_rank(std::ranges::any_of(all.ranks, has_limit)) &&
         usage(problem, choice, Extent::with_scratch).is_short_of(Tier::device);
}

// Asking a GPU for its scratch is slow, and is left out where the rest does not fit.
bool Survey::fits(const Problem& problem, const Choice& choice) const {
  const bool asks_gpu = device_ != nullptr && !device_->info().shares_host_memory;
  const auto fits_with = [&](Extent extent) { return usage(problem, choice, extent).fits(); };
  return fits_with(Extent::state) && (!asks_gpu || fits_with(Extent::programs)) &&
         fits_with(Extent::with_scratch);
}

}  // namespace strata::planner
