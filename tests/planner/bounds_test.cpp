// Planning takes bounded memory, and the short steps that it builds for that stand in well for long ones.

#include <sys/resource.h>

#include "core/random.h"
#include "planner/compile.h"
#include "planner/memory/footprint.h"
#include "planner/memory/step_size.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

constexpr std::string_view kOpenTiers =
    "offload: {parameters: auto, gradients: auto, optimizer: auto, activations: auto}";

int64_t peak_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} << 10;
}

class Draws {
 public:
  explicit Draws(int seed) : key_(random_key(seed, "plans")) {}

  template <typename T>
  T of(std::initializer_list<T> values) {
    return values.begin()[random_bits(key_, count_++) % values.size()];
  }

 private:
  uint64_t key_, count_ = 0;
};

// The models are small, so that 200 searches take a minute. So are some of the cards, which then must
// offload.
std::string random_cluster(Draws& draws) {
  std::string text = "nodes:\n";
  for (int group = draws.of({1, 1, 1, 2, 2, 3}); group > 0; --group) {
    std::string cards;
    for (int card = draws.of({1, 1, 2, 2, 3}); card > 0; --card) {
      const char* like = draws.of({"RTX-4090", "RTX-A6000", "RTX-3090", "L4", "A100-40GB", "H100-80GB"});
      cards += fmt::format("{{like: {}, memory: {}MiB}}, ", like, draws.of({3700, 3900, 4400, 8000, 24000}));
    }
    const int count = draws.of({1, 1, 1, 1, 1, 1, 2, 8});
    const int host = draws.of({1, 16, 128});
    const int network = draws.of({1, 25, 400});
    text += fmt::format("  - {{count: {}, gpu: [{}], host_memory: {}GiB, network: {}Gbit/s{}}}\n", count,
                        cards, host, network, draws.of({"", ", nvme: {read: 7GB/s, write: 5GB/s}"}));
  }
  return text;
}

std::string random_keys(Draws& draws) {
  std::string keys(kOpenTiers);
  const auto add = [&](std::string_view key, auto value) { keys += fmt::format(", {}: {}", key, value); };
  add("model.config.hidden_size", draws.of({64, 512, 1024}));
  add("model.config.num_hidden_layers", draws.of({1, 2, 4}));
  add("model.config.tie_word_embeddings", draws.of({false, true}));
  add("model.config.max_position_embeddings", 16384);
  add("data.sequence_length", draws.of({128, 512, 2048, 16384}));
  add("train.global_batch", draws.of({1, 3, 7, 12, 16, 64, 500, 4096, 30000}));
  add("train.micro_batch", draws.of({"auto", "auto", "1"}));
  add("parallel.schedule", draws.of({"auto", "auto", "auto", "1f1b", "layer-major", "round-robin"}));
  return keys;
}

TEST(Bounds, TwoHundredRandomClustersAndBatchesEachPlanInUnderOneGiB) {
  int planned = 0, offloaded = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Draws draws(seed);
    const std::string cluster = random_cluster(draws), keys = random_keys(draws);
    SCOPED_TRACE(fmt::format("seed {}: {}\n{}", seed, keys, cluster));
    try {
      const Findings findings = Planning(cluster, keys).find(0.001);
      planned += findings.plans.empty() ? 0 : 1;
      offloaded += !findings.plans.empty() && findings.plans.front().choice.settings.offloads() ? 1 : 0;
    } catch (const InputError&) {
      continue;  // such as a batch too small for the replicas
    }
    ASSERT_LT(peak_bytes(), int64_t{1} << 30);
  }
  EXPECT_GT(planned, 150);
  EXPECT_GT(offloaded, 20);
}

constexpr std::string_view kFourCards =
    "nodes: [{gpus: 4, gpu: RTX-4090, nvme: {read: 7GB/s, write: 5GB/s}}]";

class LongStep : public testing::TestWithParam<const char*> {};

// Against the whole step, built and replayed.
TEST_P(LongStep, FollowsFromShortOnes) {
  const Planning planning(kFourCards,
                          fmt::format("train.micro_batch: 1, offload.recompute: full, {}", GetParam()));
  const Outcome outcome = planning.given();
  const Scenario scenario = planning.problem.scenario(outcome.choice);
  const Prediction whole = simulate(scenario, planning.cluster, {.whole_actions = kMostActionsAtOnce});
  const Prediction cut = simulate(scenario, planning.cluster, {.whole_actions = 5000});
  EXPECT_LT(cut.actions, whole.actions / 2);
  EXPECT_NEAR(cut.step_seconds / whole.step_seconds, 1, 0.02);
  EXPECT_NEAR(cut.written_bytes, whole.written_bytes, 0.02 * whole.written_bytes);

  // Estimates of memory take over only for longer steps.
  Plan plan = scenario.plan;
  scenario.settle(plan, 0);
  while (is_footprint_exact(RankPlan(plan, 0))) plan.micro_batches = 2 * plan.micro_batches + 1;
  const RankPlan rank_plan(plan, 0);
  const TierBytes built = footprint_of(rank_plan).total(), estimated = estimate_footprint(rank_plan).total();
  for (int tier = 0; tier < kTierCount; ++tier)
    EXPECT_NEAR(estimated[tier], built[tier], 0.01 * built[tier]) << tier;
  const double ratio =
      size_step(rank_plan).actions(plan) / static_cast<double>(compile_steady_step(rank_plan).actions.size());
  EXPECT_TRUE(ratio > 0.5 && ratio < 2) << ratio;
}

INSTANTIATE_TEST_SUITE_P(
    Bounds, LongStep,
    testing::Values(
        "train.global_batch: 1000, parallel: {data: 1, tensor: 1, pipeline: 4, schedule: zero-bubble}",
        "train.global_batch: 1000, parallel: {data: 1, tensor: 2, pipeline: 2, schedule: interleaved}",
        "train.global_batch: 1000, parallel: {zero: 2, wave: 4, stages: [{ranks: [0, 1], batch_shares: [5, "
        "3]}]}",
        "train.global_batch: 1200, parallel: {pipeline: 3, schedule: round-robin, wave: 8}, "
        "offload.parameters: host",
        "train.global_batch: 100, parallel: {data: 1, tensor: 1, pipeline: 1, wave: 4}, "
        "offload: {parameters: nvme, gradients: nvme, optimizer: nvme, activations: host}"));

TEST(Bounds, OneLongWaveTakesTheMemoryThatShortOnesPromise) {
  const Planning planning(
      kFourCards,
      "train: {global_batch: 2048, micro_batch: 1}, offload: {recompute: full, activations: host}, "
      "parallel: {data: 1, tensor: 1, pipeline: 1, wave: 2048}");
  const Scenario scenario = planning.problem.scenario(planning.given().choice);
  const RankPlan rank_plan(scenario.plan, 0);
  ASSERT_TRUE(with_shorter_waves(scenario.plan, size_step(rank_plan), 3e3));
  const TierBytes built = footprint_by_steady_step(rank_plan).arenas,
                  estimated = rough_footprint_of(rank_plan).arenas;
  for (int tier = 0; tier < kTierCount; ++tier)
    EXPECT_NEAR(estimated[tier], built[tier], 0.02 * built[tier]) << tier;
}

}  // namespace
}  // namespace strata::planner
