#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "offload/fill_tiers.h"
#include "offload/traffic.h"
#include "planner/memory/footprint.h"
#include "tests/namespaces.h"
#include "tests/parallel/plans.h"

namespace strata {
namespace {

using enum Tier;

constexpr int kBlocks = 8;
constexpr int kSteady = 1;

// A unit is a segment. The head's norm is a group as large as any, so there are kBlocks + 2.
Plan streamed(int wave, int micro_batches, int blocks = kBlocks) {
  return even_plan({.order = Order::layer_major,
                    .virtual_stages = blocks + 2,
                    .wave = wave,
                    .blocks = blocks,
                    .micro_batches = micro_batches,
                    .recompute = Recompute::full});
}

// Of one group in the middle of the model, in bytes for each element.
std::pair<double, double> read_and_written(const Plan& plan) {
  const Program program = compile({plan, 0}).at(kSteady);
  Traffic traffic;
  for (const Action& action : program.actions) {
    if (action.group == 3) traffic.add(program, action);
  }
  return {static_cast<double>(traffic.read_bytes) / kMiB, static_cast<double>(traffic.written_bytes) / kMiB};
}

// The forward pass takes the new weights from the update, not from the disk.
TEST(OffloadTraffic, EqualsTheory) {
  const auto all = [](const Plan& plan) { return offloaded(plan, {nvme, nvme, nvme}); };
  EXPECT_EQ(read_and_written(all(streamed(4, 4))), std::pair(12 + 4 + 2.0, 12 + 4 + 2.0));
  EXPECT_EQ(read_and_written(all(streamed(2, 4))), std::pair(12 + 2 * 4 + 3 * 2.0, 12 + 2 * 4 + 2.0));
  EXPECT_EQ(read_and_written(offloaded(streamed(2, 4), {host, device, nvme})), std::pair(12.0, 12.0));

  Plan narrow = all(streamed(4, 4));
  narrow.optimizer = made_up_optimizer(2, DType::bf16);
  narrow.offload.gradient_dtype = DType::bf16;
  EXPECT_EQ(read_and_written(narrow), std::pair(4 + 2 + 2 * 2.0, 4 + 2 + 2.0));
}

TEST(OffloadMemory, DoesNotGrowWithDepth) {
  const auto bytes = [](int blocks) {
    return memory_needed({offloaded(streamed(4, 4, blocks), {nvme, nvme, nvme}, nvme), 0});
  };
  const TierBytes shallow = bytes(16), deep = bytes(64);
  EXPECT_LE(deep[0], shallow[0] + 2 * kMiB);
  EXPECT_EQ(deep[1], shallow[1]);
  EXPECT_GT(deep[2], 3 * shallow[2]);
}

// Following waits and the order of streams.
bool depends_on(const Program& program, int later, int earlier) {
  std::vector<bool> depends(program.actions.size());
  std::array<bool, kStreamCount> streams = {};
  for (int index = earlier; index <= later; ++index) {
    const Action& action = program.actions[index];
    bool& own = streams[static_cast<int>(action.stream)];
    own = depends[index] =
        own || index == earlier || std::ranges::any_of(action.waits, [&](const ActionRef& wait) {
          return wait.program == kSteady && wait.action < index && depends[wait.action];
        });
  }
  return depends[later];
}

TEST(OffloadOverlap, NoTransferAndItsNeighboursComputeWaitForEachOther) {
  const Plan plan = offloaded(streamed(2, 2), {host, host, host}, host);
  const Program program = compile({plan, 0}).at(kSteady);
  const auto all = [&](ActionKind kind, int Action::*number, int value) {
    std::vector<int> indices;
    for (int index = 0; index < std::ssize(program.actions); ++index) {
      if (program.actions[index].kind == kind && program.actions[index].*number == value)
        indices.push_back(index);
    }
    return indices;
  };
  const std::vector<int> loads = all(ActionKind::load, &Action::group, 4);  // four chunks, in each direction
  ASSERT_EQ(loads.size(), 8);
  EXPECT_FALSE(depends_on(program, loads[3], all(ActionKind::forward, &Action::unit, 3).front()));
  EXPECT_FALSE(depends_on(program, loads[7], all(ActionKind::recompute, &Action::unit, 5).front()));
  EXPECT_TRUE(depends_on(program, all(ActionKind::recompute, &Action::unit, 4).front(), loads[7]));
  EXPECT_FALSE(depends_on(program, all(ActionKind::backward_weights, &Action::unit, 3).back(),
                          all(ActionKind::store, &Action::group, 4).front()));
}

// In waves of one, recomputation hides the fetch, and a third gradient would only take memory.
TEST(OffloadOverlap, AGradientReturnsAUnitAheadUnlessRecomputationHidesIt) {
  for (const int wave : {1, 2}) {
    const Program program = compile({offloaded(streamed(wave, 2 * wave), {host, host, host}), 0}).at(kSteady);
    int fetch = -1, end_of_unit_before = -1;  // in the second wave
    for (int index = 0; index < std::ssize(program.actions); ++index) {
      const Action& action = program.actions[index];
      if (action.kind == ActionKind::backward_weights && action.unit == 5) end_of_unit_before = index;
      if (action.kind == ActionKind::load && action.group == 4 &&
          program.buffers[action.find(Role::target)->buffer].role == Role::gradient)
        fetch = index;
    }
    ASSERT_GE(fetch, 0);
    EXPECT_EQ(depends_on(program, fetch, end_of_unit_before), wave == 1) << wave;
  }
}

TEST(OffloadOverlap, TheFirstUpdatesFindTheirStateInMemory) {
  const Plan plan = offloaded(streamed(2, 2), {device, device, nvme});
  for (const Program& program : compile({plan, 0})) {
    const auto carried = [&](Carry carry) {
      return std::ranges::count(program.buffers, carry, &Buffer::carry);
    };
    EXPECT_EQ(carried(Carry::in), updates(program.kind) ? 6 : 0);
    EXPECT_EQ(carried(Carry::out), trains(program.kind) ? 6 : 0);
  }
}

TEST(OffloadUpdates, AreSplitInThePlansRatio) {
  for (const double share : {0.0, 0.3, 1.0}) {
    Plan plan = offloaded(streamed(1, 1), {host, host, host});
    plan.offload.host_update_share = share;
    EXPECT_EQ(traffic_of(compile({plan, 0}).at(kSteady)).host_update_elements,
              std::llround(share * (kBlocks + 2) * kMiB));
  }
}

TEST(HidingTokens, FollowTheSlowestResource) {
  const Plan plan = offloaded(streamed(4, 4), {host, host, host});
  const RankPlan rank_plan(plan, 0);
  const Program step = compile(rank_plan).at(kSteady);
  // The update of 10 Mi elements takes 10 s, and a token's forward pass 8 ms.
  EXPECT_DOUBLE_EQ(
      hiding_tokens(step, rank_plan, 100, {.flops = 1e6, .link_bytes = 1e15, .host_update_elements = kMiB}),
      1250);
}

TEST(FillTiers, FillsTheFastestFirstAndStaysInsideAnyRoom) {
  Plan plan = streamed(4, 4, 24);
  const TierBytes resident = memory_needed({plan, 0});
  plan.offload = leanest_offload(plan, 0, {});
  const TierBytes leanest = planner::footprint_of(RankPlan(plan, 0)).total();
  ASSERT_LT(leanest[0], resident[0] / 8);

  for (const double on_device : {0.0, 0.3, 1.0}) {
    for (const double on_host : {0.0, 0.3, 1.2}) {
      const auto between = [&](int64_t least, double share) {
        return least + std::llround(share * static_cast<double>(resident[0]));
      };
      const MemoryLimit limit = {between(leanest[0], on_device), between(leanest[1], on_host)};
      plan.offload = fill_tiers(plan, 0, {}, limit, planner::safe_footprint);
      const TierBytes bytes = planner::footprint_of(RankPlan(plan, 0)).total();
      EXPECT_TRUE(limit.holds(bytes));
      EXPECT_EQ(bytes[2] == 0, on_device + on_host >= 1);
      const int64_t largest_step = 12 * kMiB;
      if (on_device < 1) {
        EXPECT_GT(bytes[0], limit.device_bytes - largest_step);
      }
      if (bytes[2] > 0) {
        EXPECT_GT(bytes[1], limit.host_bytes - largest_step);
      }
    }
  }
}

TEST(FillTiers, KeepsWishes) {
  const Plan plan = streamed(4, 4);
  const Offload offload = fill_tiers(plan, 0, {.gradients = nvme, .activations = host},
                                     {INT64_MAX, INT64_MAX}, planner::safe_footprint);
  EXPECT_EQ(offload.homes_of(3), (Offload::Homes{device, nvme, device}));
  EXPECT_EQ(offload.activations_of(3), host);
}

}  // namespace
}  // namespace strata
