// Plans for models with experts.

#include <set>

#include "planner/compile.h"
#include "planner/first_fit.h"
#include "planner/memory/linear_footprint.h"
#include "planner/memory/step_size.h"
#include "planner/plan_job.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

// Cards on which only arithmetic and the link take time, one for each of these speeds in TFLOP/s.
std::string ideal_cards(const std::vector<int>& speeds, std::string_view link = "1000TB/s") {
  std::string cards;
  for (const int speed : speeds) {
    cards += fmt::format(
        "{{memory: 1TiB, bf16: {0}TFLOPS, bf16_attention: {0}TFLOPS, fp32: 1TFLOPS, memory_bandwidth: "
        "1000TB/s, "
        "pcie: 1000TB/s, link: {1}, link_latency: 0s, launch: 0s}}, ",
        speed, link);
  }
  return fmt::format("nodes: [{{host_bandwidth: 1000TB/s, gpu: [{}]}}]", cards);
}

// By hand, for small_mixture: the weights of one expert, and those of a block without its experts.
constexpr double kExpertWeights = 3 * 1024 * 512, kOtherWeights = 1024 * (2 * 1024 + 2 * 512 + 16);

// Of a step's 8 sequences at 1 TFLOP/s, if the grouped products of activations take so many times their rows.
double seconds_of_mixture(double padding) {
  const double block = 6 * kOtherWeights + 3.5 * 4 * 256 * 1024 + (4 * padding + 2) * 2 * kExpertWeights;
  return 8 * 512 * (4 * block + 6.0 * 4096 * 1024) / 1e12;
}

TEST(ExpertCosts, FollowTheChosenExpertsAndTheirLastTiles) {
  for (const auto& [micro_batch, rows] : {std::pair(8, 512.0), {1, 64.0}}) {
    const Planning planning(
        ideal_cards({1}),
        small_mixture() + fmt::format("train.micro_batch: {}, offload.recompute: none", micro_batch));
    EXPECT_NEAR(planning.given().prediction.step_seconds / seconds_of_mixture((rows + 64) / rows), 1, 2e-3);
  }
}

// Each of a block's four exchanges brings or returns the other replica's tokens. The link is the only cost.
TEST(ExpertCosts, SendEachTokenToEachReplicaAndNoGradientOfAnExpert) {
  const auto seconds = [](int degree) {
    const std::string keys = fmt::format(
        "train.micro_batch: 4, offload.recompute: none, parallel: {{data: 2, tensor: 1, pipeline: 1, zero: "
        "0, expert: {}}}",
        degree);
    return Planning(ideal_cards({1000, 1000}, "1MB/s") + "\nsoftware: {overlap: false}",
                    small_mixture() + keys)
        .given()
        .prediction.step_seconds;
  };
  constexpr double kGradientBytes = 4 * (4 * kOtherWeights + 2 * 4096 * 1024);
  EXPECT_NEAR(seconds(1) / ((kGradientBytes + 4 * 4 * 16 * kExpertWeights) / 1e6), 1, 0.005);
  EXPECT_NEAR(seconds(2) / ((kGradientBytes + 4 * 4 * 512 * (4 * 2 * 1024 + 3 * 2 * 4)) / 1e6), 1, 0.005);
}

TEST(ExpertCosts, HideARowOfCollectivesBehindTheKernelsThatFollowIt) {
  const Cluster cluster = parse_cluster(ideal_cards({1, 1}, "1GB/s"), "cluster");
  const Work gather = {.kind = Work::Kind::all_gather, .bytes = 2e9, .axis = Axis::expert};  // a second
  const auto hidden = [&](double kernel_seconds) {
    const std::vector<Work> calls = {
        gather,
        gather,
        gather,
        {.kind = Work::Kind::product, .flops = kernel_seconds * 1e12, .beside = 1},
        gather};
    std::vector<double> all;
    for (const Overlap& overlap :
         overlaps_of(calls, calls, {.expert = {{2, 2, 2}}}, cluster.workers().front(), cluster, DType::bf16))
      all.push_back(overlap.hidden_seconds);
    return all;
  };
  EXPECT_EQ(hidden(1.5), (std::vector<double>{0, 1, 0.5, 0}));
  EXPECT_EQ(hidden(9), (std::vector<double>{0, 1, 1, 0}));
}

TEST(ExpertCosts, MakeReplicasWaitForEachOtherUnlessTheirSharesFollowTheirSpeed) {
  const auto seconds = [](int micro_batch, std::string_view shares) {
    const std::string keys = fmt::format(
        "train.micro_batch: {}, offload.recompute: none, parallel: {{zero: 0, expert: 2, stages: [{{ranks: "
        "[0, 1], batch_shares: {}}}]}}",
        micro_batch, shares);
    return Planning(ideal_cards({3, 1}), small_mixture(64) + keys).given().prediction.step_seconds;
  };
  // In each of four chunks, an expert has 32 rows, which take a tile of 128.
  EXPECT_NEAR(seconds(4, "[1, 1]") / seconds_of_mixture(4), 1.0 / 2, 0.005);
  EXPECT_NEAR(seconds(6, "[3, 1]") / seconds_of_mixture(4), 1.0 / 4, 0.005);
}

TEST(ExpertCosts, AreTheSameForOneRankOfACohortAsForAll) {
  constexpr std::string_view kMixed =
      "nodes: [{count: 2, gpu: A100-40GB, gpus: 4, network: 100Gbit/s}, {count: 2, gpu: RTX-4090, gpus: 4, "
      "network: 25Gbit/s}]";
  for (const char* keys : {"data: 16, tensor: 1, pipeline: 1, zero: 3, expert: 4",
                           "data: 8, tensor: 2, pipeline: 1, zero: 1, shard_group: 4, expert: 8",
                           "data: 4, tensor: 2, pipeline: 2, zero: 0, schedule: interleaved, expert: 2",
                           "zero: 1, expert: 2, stages: [{ranks: [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, "
                           "14, 7, 15], batch_shares: [2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1]}]"}) {
    const Planning planning(
        kMixed, small_mixture() +
                    fmt::format("train.global_batch: 48, train.micro_batch: 3, parallel: {{{}}}", keys));
    const Outcome merged = planning.given();
    const Prediction apart =
        try_choice(merged.choice, planning.problem, {.merging = Merging::none}).prediction;
    EXPECT_NEAR(merged.prediction.step_seconds / apart.step_seconds, 1, 0.03) << keys;
    EXPECT_LE(2 * merged.prediction.cohorts, apart.cohorts) << keys;
    const std::vector<TierBytes> surveyed =
        Survey().footprints(planning.problem, merged.choice, Survey::Extent::with_scratch);
    for (size_t rank = 0; rank < apart.memory.size(); ++rank) {
      const auto bytes = static_cast<double>(apart.memory[rank][kOnDevice]);
      EXPECT_NEAR(merged.prediction.memory[rank][kOnDevice], bytes, 2e-3 * bytes) << keys;
      EXPECT_NEAR(surveyed[rank][kOnDevice], bytes, 2e-3 * bytes) << keys;
    }
  }
}

// As the engine opens them: one for each set of several ranks on each stream.
TEST(ExpertCosts, CountEachCommunicator) {
  for (const int degree : {1, 2, 4, 8}) {
    for (const char* keys :
         {"zero: 0", "zero: 1", "zero: 3", "zero: 2, shard_group: 4", "zero: 3, shard_group: 8"}) {
      const Planning planning(
          "nodes: [{gpu: H100, gpus: 16}]",
          small_mixture() +
              fmt::format("parallel: {{data: 8, tensor: 2, pipeline: 1, expert: {}, {}}}", degree, keys));
      const Choice choice = usual_choice(planning.problem);
      const Plan plan = planning.problem.draft(choice).plan;
      const RankPlan rank_plan(plan, 0);
      std::set<std::pair<StreamKind, std::vector<int>>> opened;
      for (int number = 0; number < kProcessGroupCount; ++number) {
        const auto group = static_cast<ProcessGroup>(number);
        if (rank_plan.uses(group) && rank_plan.members(group).size() > 1)
          opened.emplace(stream_of(group), rank_plan.members(group));
      }
      EXPECT_EQ(planning.problem.communicators(choice).front().groups, std::ssize(opened)) << degree << keys;
    }
  }
}

constexpr std::string_view kStateOnHost =
    "offload: {parameters: host, gradients: host, optimizer: host, recompute: "
    "full}, ";

TEST(StreamedExperts, AreSizedAsTheyAreBuilt) {
  const Planning planning("nodes: [{gpu: L4}]",
                          small_mixture(64) + std::string(kStateOnHost) +
                              "train.global_batch: 4, train.micro_batch: 1, parallel.wave: 4");
  const Choice choice = usual_choice(planning.problem);
  Plan plan = planning.problem.draft(choice).plan;
  plan.offload = offload::leanest_offload(plan, 0, planning.problem.tiers_for(choice.settings));
  const LinearFootprint linear(RankPlan(plan, 0));
  std::vector<int64_t> on_device;
  for (const bool holds : {false, true}) {
    plan.offload.holds_experts = holds;
    const RankPlan rank_plan(plan, 0);
    const double ratio = size_step(rank_plan).actions(plan) /
                         static_cast<double>(compile_steady_step(rank_plan).actions.size());
    EXPECT_TRUE(ratio > 0.5 && ratio < 2) << ratio;
    on_device.push_back(footprint_of(rank_plan).arenas[kOnDevice]);
    EXPECT_NEAR(linear(rank_plan)[kOnDevice], on_device.back(), 0.03 * on_device.back()) << holds;
  }
  EXPECT_GT(on_device[1] - on_device[0], 0.6 * 6 * 64 * kExpertWeights);
}

// A layer's experts and their gradients take 576 MiB.
TEST(StreamedExperts, AreTheLastResortAndThenGetALargeMicroBatch) {
  const auto settle = [](int mebibytes) {
    const Planning planning("nodes: [{gpu: L4}]",
                            small_mixture(64) + std::string(kStateOnHost) +
                                fmt::format("train.global_batch: 32, memory.device: {}MiB", mebibytes));
    const Choice choice = first_fit(planning.problem, usual_choice(planning.problem));
    EXPECT_TRUE(Survey().fits(planning.problem, choice)) << mebibytes;
    Scenario scenario = planning.problem.scenario(choice);
    scenario.settle(scenario.plan, 0);
    return std::pair(scenario.plan.offload.holds_experts, choice.settings.micro_batch);
  };
  EXPECT_TRUE(settle(1400).first);
  const auto [holds, micro_batch] = settle(400);
  EXPECT_FALSE(holds);
  EXPECT_GE(micro_batch, 2);
}

TEST(ExpertSearch, FindsADegreeAsGoodAsAnyThatIsGivenAndWritesIt) {
  const std::string keys =
      small_mixture(64) +
      "train.global_batch: 64, parallel.data: 8, parallel.tensor: 1, parallel.pipeline: 1";
  constexpr std::string_view kCards = "nodes: [{gpu: A100-40GB, gpus: 4, count: 2, network: 50Gbit/s}]";
  const Planning open(kCards, keys);
  const Outcome best = open.find(0.05).plans.at(0);
  EXPECT_GT(best.choice.settings.expert, 1);
  for (const int degree : {1, 2, 4, 8}) {
    const Findings found = Planning(kCards, fmt::format("{}, parallel.expert: {}", keys, degree)).find(0.05);
    for (const Outcome& each : found.plans) EXPECT_EQ(each.choice.settings.expert, degree);
    EXPECT_LT(best.prediction.step_seconds, 1.02 * found.plans.at(0).prediction.step_seconds) << degree;
  }

  Job written;
  apply_settings(parse_yaml(to_yaml(open.problem.job_for(best.choice)), "plan"), {}, written);
  const Outcome again = plan_job(open.problem.with(written)).plans.at(0);
  EXPECT_EQ(again.choice.settings, best.choice.settings);
  EXPECT_NEAR(again.prediction.step_seconds / best.prediction.step_seconds, 1, 1e-6);
}

}  // namespace
}  // namespace strata::planner
