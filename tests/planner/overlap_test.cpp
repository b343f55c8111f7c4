// Tensor-parallel collectives beside compute, and the order in which NCCL starts its kernels.

#include "parallel/passes/passes.h"
#include "planner/compile.h"
#include "planner/simulator/step_graph.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

// Where the time of one block goes, forward and backward, in Llama 70B at tensor degree 8: the difference of
// two depths.
struct BlockTime {
  double seconds = 0;
  Spending spending;

  double part(Spent what) const { return spending[static_cast<int>(what)] / seconds; }
  double exposed() const { return part(Spent::links) + part(Spent::network); }
};

std::string h100_nodes(int count) {
  return fmt::format("nodes: [{{count: {}, gpu: H100, gpus: 8, network: 3200Gbit/s}}]", count);
}

std::string llama_70b(int layers, int tokens) {
  return fmt::format(
      "model.config: {{model_type: llama, vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672, "
      "num_hidden_layers: {}, num_attention_heads: 64, num_key_value_heads: 8}}, data.sequence_length: {}, "
      "offload.recompute: none, ",
      layers, tokens);
}

// Each node takes 16 sequences. Over several nodes, ZeRO-3 shards the state.
std::string at_degree_8(int nodes) {
  return fmt::format(
      "train: {{global_batch: {0}, micro_batch: {1}}}, "
      "parallel: {{data: {1}, tensor: 8, pipeline: 1, zero: {2}, schedule: 1f1b}}",
      16 * nodes, nodes, nodes > 1 ? 3 : 0);
}

BlockTime time_block(int tokens, int nodes, bool overlaps) {
  const auto predict = [&](int layers) {
    Planning planning(h100_nodes(nodes), llama_70b(layers, tokens) + at_degree_8(nodes));
    planning.cluster.software.overlap = overlaps;  // in the text, it would also choose other trainers' rates
    return planning.given().prediction;
  };
  const Prediction shallow = predict(8), deep = predict(16);
  constexpr double kPasses = 8 * 16;
  BlockTime block = {(deep.step_seconds - shallow.step_seconds) / kPasses};
  for (int what = 0; what < kSpentCount; ++what)
    block.spending[what] = (deep.spending[what] - shallow.spending[what]) / kPasses;
  fmt::print("{} tokens on {} GPUs, {}: {:.2f} ms a block, {:.1f}% exposed, {:.1f}% contention\n", tokens,
             8 * nodes, overlaps ? "overlapped" : "in turn", 1e3 * block.seconds, 100 * block.exposed(),
             100 * block.part(Spent::contention));
  return block;
}

TEST(Overlap, ExposesAtMostATenthOfA70BBlockAtTensorDegree8) {
  for (const int tokens : {4096, 8192}) {
    const BlockTime serial = time_block(tokens, 1, false), block = time_block(tokens, 1, true);
    EXPECT_GT(serial.exposed(), 0.2);
    EXPECT_LE(block.exposed(), 0.1);
    // Nothing runs beside the two collectives of attention's forward pass, and no compute is lost.
    EXPECT_GT(block.exposed() * block.seconds, serial.exposed() * serial.seconds * 2 / 8);
    EXPECT_GT(block.part(Spent::compute) * block.seconds, serial.part(Spent::compute) * serial.seconds);
    EXPECT_LT(block.seconds, 0.96 * serial.seconds);
  }
}

TEST(Overlap, DoesSoBesideZero3Too) {
  EXPECT_LE(time_block(8192, 4, true).exposed(), 0.1);
}

// A gather behind a reduce-scatter is in time for its own block, so only the order of launches makes it late.
TEST(LaunchOrder, HoldsABlockUntilTheCollectiveBeforeItHasStarted) {
  const Planning planning(h100_nodes(4), llama_70b(16, 8192) + at_degree_8(4));
  const Scenario scenario = planning.problem.scenario(planning.given().choice);
  const Cohorts cohorts = find_cohorts(scenario, Merging::alike);
  ASSERT_EQ(cohorts.all.size(), 1);
  const auto seconds = [&](const std::vector<Program>& programs) {
    const StepGraph graph(scenario, planning.cluster, cohorts, programs, /*steps=*/1);
    return graph.timeline().end(graph.last_report());
  };
  std::vector<Program> programs = {compile_steady_step(RankPlan(scenario.plan, 0))};
  const double apart = seconds(programs);
  for (Action& action : programs.front().actions) {
    action.waits.clear();
    if (action.stream == StreamKind::gather) action.stream = StreamKind::communication;
  }
  // In each of four micro-batches, most blocks then wait for three quarters of a gradient to pass a port.
  constexpr double kGradientSeconds = 4 * (8192.0 * (2 * 8192 + 2 * 1024 + 3 * 28672) / 8) * 0.75 / 50e9;
  EXPECT_NEAR((seconds(add_waits(programs)) - apart) / (4 * 16 * kGradientSeconds), 1, 0.25);
}

TEST(LaunchOrder, CostsAShardedPipelineLittle) {
  const Planning planning(
      h100_nodes(4),
      llama_70b(32, 8192) +
          "train: {global_batch: 64, micro_batch: 1}, "
          "parallel: {data: 8, tensor: 1, pipeline: 4, zero: 3, schedule: layer-major, wave: 4}");
  Scenario scenario = planning.problem.scenario(planning.given().choice);
  const double ordered = simulate(scenario, planning.cluster).step_seconds;
  scenario.plan.overlaps = false;
  const double unordered = simulate(scenario, planning.cluster).step_seconds;
  EXPECT_GT(ordered, unordered);
  EXPECT_LT(ordered, 1.03 * unordered);
}

}  // namespace
}  // namespace strata::planner
