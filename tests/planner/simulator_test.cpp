#include <numeric>

#include "core/cpu/cpu_device.h"
#include "engine/setup/prepared_job.h"
#include "parallel/round_robin/plan_rotation.h"
#include "planner/memory/footprint.h"
#include "planner/simulator/timeline.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

TEST(Fp8, IsFasterAndLargerOnACardThatHasItAndRefusedOnOthers) {
  const std::string keys =
      "model.config.hidden_size: 4096, model.config.intermediate_size: 16384, "
      "train.micro_batch: 8, offload.recompute: none, train.precision: ";
  const Planning plain("nodes: [{gpu: H100}]", keys + "bf16"), fp8("nodes: [{gpu: H100}]", keys + "fp8");
  const Outcome outcome = fp8.given();
  const double gain = plain.given().prediction.step_seconds / outcome.prediction.step_seconds;
  EXPECT_GT(gain, 1.1);
  EXPECT_LT(gain, 2 * kSustainedOfFp8);
  EXPECT_GT(fp8.problem.whole_cost().units[1].workspace_bytes,
            plain.problem.whole_cost().units[1].workspace_bytes + 2 * 16384 * 4096);
  EXPECT_EQ(fp8.problem.job_for(outcome.choice).text_of("train.precision"), "fp8");
  EXPECT_FALSE(Planning("nodes: [{gpu: H100}]", keys + "auto").problem.fp8_products);

  EXPECT_TRUE(refused([&] { Planning("nodes: [{gpu: [H100, A100-80GB]}]", keys + "fp8"); },
                      {"train.precision", "A100-80GB"}));
  const Cluster given = parse_cluster("nodes: [{gpu: {like: A100-80GB, fp8: 500TFLOP/s}}]", "cluster");
  EXPECT_EQ(parse_cluster(to_yaml(given), "written").nodes[0].cards[0].fp8, 500e12);
}

TEST(Timeline, SlowsTasksOnlyWhileTheyCrowdAResource) {
  Timeline timeline;
  const int short_one = timeline.add(0), long_one = timeline.add(1), light = timeline.add(2),
            after = timeline.add(2);
  timeline.order(short_one, after);
  timeline.order(light, after);
  timeline.run({{1, {{0, 1}}}, {3, {{0, 1}, {1, 0.25}}}, {1.5, {{1, 0.5}}}}, 2);
  EXPECT_DOUBLE_EQ(timeline.end(short_one), 2);
  EXPECT_DOUBLE_EQ(timeline.end(long_one), 4);
  EXPECT_DOUBLE_EQ(timeline.end(light), 1.5);
  EXPECT_DOUBLE_EQ(timeline.end(after), 3.5);
  EXPECT_EQ(timeline.cause(after), short_one);
}

// Cards on which only arithmetic, and perhaps the network, takes time.
std::string ideal_cluster(int nodes, int cards, std::string_view network = "1000TB/s") {
  return fmt::format(
      "nodes: [{{count: {}, gpus: {}, network: {}, network_latency: 0s, host_bandwidth: 1000TB/s, gpu: "
      "{{memory: 1TiB, bf16: 1TFLOPS, "
      "bf16_attention: 1TFLOPS, fp32: 1TFLOPS, memory_bandwidth: 1000TB/s, pcie: 1000TB/s, link: 1000TB/s, "
      "link_latency: 0s, launch: 0s}}}}]",
      nodes, cards, network);
}

// By hand, for the model of job_with: the weights of a block, and its forward FLOPs for one sequence.
constexpr double kBlockWeights = 1024 * (1024 + 2 * 512) + 1024 * 1024 + 3 * 1024 * 4096;
constexpr double kBlockProducts = 2 * 512 * kBlockWeights, kBlockAttention = 4.0 * 512 * 256 * 1024;
constexpr double kBlockSeconds = (3 * kBlockProducts + 3.5 * kBlockAttention) / 1e12;

constexpr std::string_view kPlain = "train.micro_batch: 1, offload.recompute: none, parallel.tensor: 1";

TEST(Simulator, TimesOneCardByItsFlops) {
  const Prediction prediction =
      Planning(ideal_cluster(1, 1), fmt::format("{}, parallel.data: 1, parallel.pipeline: 1", kPlain))
          .given()
          .prediction;
  EXPECT_NEAR(prediction.step_seconds / (8 * (4 * kBlockSeconds + 6.0 * 512 * 4096 * 1024 / 1e12)), 1, 1e-3);
  EXPECT_EQ(prediction.bottleneck(), Spent::compute);
}

TEST(Simulator, IdlesAsPipelinesDoOnPaper) {
  const auto turns = [](std::string_view schedule) {
    const std::string keys = fmt::format(
        "{}, model.config.vocab_size: 8, model.config.num_hidden_layers: 8, parallel.schedule: {}, "
        "parallel.stages: "
        "[{{layers: 2, ranks: 0}}, {{layers: 2, ranks: 1}}, {{layers: 2, ranks: 2}}, {{layers: 2, ranks: "
        "3}}]",
        kPlain, schedule);
    return Planning(ideal_cluster(4, 1), keys).given().prediction.step_seconds / (2 * kBlockSeconds);
  };
  // A stage passes its gradient on before its last block's weight gradients.
  constexpr double kEarly = kBlockProducts / 1e12 / (2 * kBlockSeconds);
  EXPECT_NEAR(turns("1f1b"), 8 + 3 * (1 - kEarly), 0.05);
  const double interleaved = turns("interleaved, parallel.virtual_stages: 2");
  EXPECT_GT(interleaved, 8 + 3 * (0.5 - kEarly));
  EXPECT_LT(interleaved, 8 + 3 * 0.5);
  EXPECT_NEAR(turns("zero-bubble"), 8 + 3.0 / 3, 0.15);
}

// The network is all that takes time. Each node sends and receives half of each slab, once in each direction.
TEST(Simulator, TimesCompressedGradientsByTheirBits) {
  const auto seconds = [](int cards, std::string_view format, int zero) {
    const std::string keys =
        fmt::format("{}, parallel: {{data: {}, pipeline: 1, schedule: 1f1b, zero: {}, transport: {}}}",
                    kPlain, 2 * cards, zero, format);
    return Planning(ideal_cluster(2, cards, "1MB/s"), keys).given().prediction.step_seconds;
  };
  const double plain = seconds(1, "fp32", 0);
  EXPECT_NEAR(seconds(1, "bf16", 0) / plain, 16.0 / 32, 0.005);
  EXPECT_NEAR(seconds(1, "int8", 0) / plain, 8.5 / 32, 0.005);
  EXPECT_NEAR(seconds(4, "int8", 0) / plain, 8.5 / 32, 0.005) << "since each node sums its own first";
  EXPECT_NEAR(seconds(1, "int8", 1) / plain, (8.5 + 16) / 64, 0.005) << "since weights return in bf16";
}

TEST(Simulator, LeadsTheSearchAwayFromGathersOnceGradientsAreSmaller) {
  const auto zero_of = [](std::string_view format) {
    const Planning planning(ideal_cluster(2, 1, "1MB/s"),
                            fmt::format("parallel: {{data: 2, transport: {}}}", format));
    return planning.find(0.1).plans.at(0).choice.settings.zero;
  };
  EXPECT_GT(zero_of("fp32"), 0);
  EXPECT_EQ(zero_of("int8"), 0);
  EXPECT_TRUE(refused(
      [] {
        Planning(ideal_cluster(1, 2),
                 "parallel: {schedule: round-robin, transport: bf16}, offload.parameters: host");
      },
      {"parallel.transport", "round-robin"}));
}

// In both, each stage has as many blocks as its cards' speed asks.
TEST(Simulator, KeepsUnequalStagesBusy) {
  const auto nodes = [](int count, int cards, int teraflops) {
    return fmt::format(
        "{{count: {0}, gpus: {1}, network: 10Gbit/s, gpu: {{memory: 1TiB, bf16: {2}TFLOPS, bf16_attention: "
        "{2}TFLOPS, "
        "fp32: 1TFLOPS, memory_bandwidth: 1000TB/s, pcie: 1000TB/s, launch: 0s}}}}",
        count, cards, teraflops);
  };
  const auto blocks_of_micro_batch = [&](int slow, int fast, std::string_view fast_ranks) {
    const std::string keys = fmt::format(
        "train.micro_batch: 1, offload.recompute: none, train.global_batch: 256, model.config.vocab_size: 8, "
        "model.config.num_hidden_layers: {0}, parallel: {{zero: 0, schedule: 1f1b, stages: "
        "[{{layers: {1}, ranks: 0}}, {{layers: {1}, ranks: 1}}, {{layers: {2}, ranks: {3}}}]}}",
        2 * slow + fast, slow, fast, fast_ranks);
    const Planning planning(fmt::format("nodes: [{}, {}]", nodes(2, 1, 1), nodes(1, 4, 4)), keys);
    return planning.given().prediction.step_seconds / 256 / kBlockSeconds;
  };
  EXPECT_NEAR(blocks_of_micro_batch(2, 8, "2"), 2, 0.1);
  EXPECT_NEAR(blocks_of_micro_batch(1, 16, "[2, 3, 4, 5]"), 1, 0.2);
}

// A ring sends 2 (n - 1) / n of the gradients through each node's port, however many rings they are cut into.
// On so slow a network, collectives get half its rate.
TEST(Simulator, SharesANodesNetworkAmongItsCards) {
  constexpr double kGradientBytes = 4 * (4 * kBlockWeights + 2 * 4096 * 1024);
  for (const auto& [data, tensor] : {std::pair(8, 1), {4, 2}, {2, 4}}) {
    const Planning planning(
        ideal_cluster(2, 4, "100kB/s"),
        fmt::format("train.micro_batch: 1, parallel: {{data: {}, tensor: {}, pipeline: 1, zero: 0}}", data,
                    tensor));
    const Prediction prediction = planning.given().prediction;
    EXPECT_NEAR(prediction.step_seconds / (2.0 * (data - 1) / data * kGradientBytes / 0.5e5), 1, 2e-3)
        << data;
    EXPECT_EQ(prediction.bottleneck(), Spent::network);
  }
}

TEST(Simulator, HidesCommunicationOnlyWithOverlap) {
  const auto seconds = [](std::string_view network, std::string_view software) {
    return Planning(ideal_cluster(2, 1, network) + std::string(software),
                    "train.micro_batch: 4, offload.recompute: none, parallel: {data: 2, tensor: 1, pipeline: "
                    "1, zero: 0}")
        .given()
        .prediction.step_seconds;
  };
  const double compute = seconds("1000TB/s", ""), traffic = 4 * (4 * kBlockWeights + 2 * 4096 * 1024) / 1e9;
  EXPECT_NEAR(seconds("1GB/s", "\nsoftware: {overlap: false}"), compute + traffic, 0.02 * traffic);
  EXPECT_LT(seconds("1GB/s", ""), compute + traffic / 2);
}

TEST(Simulator, GivesOneRankOfACohortTheTimeOfThemAll) {
  constexpr std::string_view kMixed =
      "nodes: [{count: 2, gpu: A100-40GB, gpus: 4, network: 100Gbit/s}, {count: 2, gpu: RTX-4090, gpus: 4, "
      "network: 25Gbit/s}]";
  for (const char* keys :
       {"data: 16, tensor: 1, pipeline: 1, zero: 3, shard_group: 4",
        "data: 2, tensor: 2, pipeline: 4, zero: 1, schedule: 1f1b",
        "data: 4, tensor: 2, pipeline: 2, zero: 0, schedule: interleaved",
        "data: 2, tensor: 4, pipeline: 2, zero: 2, schedule: layer-major",
        "zero: 1, schedule: zero-bubble, stages: [{layers: 3, tensor: 2, ranks: [0, 1, 2, 3, 4, 5, 6, 7]}, "
        "{layers: 1, ranks: [8, 9, 10, 11, 12, 13, 14, 15]}]",
        "stages: [{ranks: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], batch_shares: [3, 3, 3, 3, 3, 3, 3, 3, 4, 4], "
        "state_shares: [2, 2, 2, 2, 2, 2, 2, 2, 1, 1]}]"}) {
    const Planning planning(kMixed, fmt::format("train.global_batch: 32, train.micro_batch: 1, "
                                                "model.config.tie_word_embeddings: true, parallel: {{{}}}",
                                                keys));
    const Outcome merged = planning.given();
    const Prediction apart =
        try_choice(merged.choice, planning.problem, {.merging = Merging::none}).prediction;
    EXPECT_NEAR(merged.prediction.step_seconds / apart.step_seconds, 1, 0.03) << keys;
    EXPECT_LE(2 * merged.prediction.cohorts, apart.cohorts) << keys;
    EXPECT_NEAR(std::accumulate(apart.spending.begin(), apart.spending.end(), 0.0) / apart.step_seconds, 1,
                1e-6);
    for (size_t rank = 0; rank < apart.memory.size(); ++rank)
      EXPECT_NEAR(
          static_cast<double>(merged.prediction.memory[rank][0]) / static_cast<double>(apart.memory[rank][0]),
          1, 1e-3)
          << keys;
  }
}

TEST(Simulator, WaitsForTheSlowestTier) {
  const auto predict = [](std::string_view tier) {
    const std::string cluster =
        "nodes: [{gpu: {like: L4, pcie: 1GB/s}, nvme: {read: 20MB/s, write: 10MB/s}}]";
    return Planning(cluster, fmt::format("{}, parallel.data: 1, parallel.pipeline: 1, offload.optimizer: {}, "
                                         "offload.host_updates: 1",
                                         kPlain, tier))
        .given()
        .prediction;
  };
  constexpr double kWeights = 4 * kBlockWeights + 2 * 4096 * 1024;
  const Prediction on_disk = predict("nvme"), on_host = predict("host");
  EXPECT_NEAR(static_cast<double>(on_disk.written_bytes) / (12 * kWeights), 1, 0.01);
  EXPECT_NEAR(on_disk.step_seconds / (12 * kWeights / 20e6 + 12 * kWeights / 10e6), 1, 0.05);
  EXPECT_EQ(on_disk.bottleneck(), Spent::disk);
  EXPECT_GT(on_host.step_seconds, 4 * kWeights / 1e9);  // the gradients' way down
  EXPECT_LT(on_host.step_seconds, predict("device").step_seconds + 6.1 * kWeights / 1e9);
}

TEST(Simulator, CountsTheBytesThatTheEngineTakes) {
  const std::string cluster = fmt::format(
      "nodes: [{{host_memory: {}, gpu: {{threads: 1, fp32: 100GFLOPS, memory_bandwidth: 10GB/s}}, nvme: "
      "{{read: 1GB/s, write: 1GB/s}}}}]",
      host_memory().total_bytes);
  for (const char* keys :
       {"offload.recompute: none", "offload.recompute: none, model.lora: {rank: 4}",
        "offload.recompute: full, parallel.schedule: round-robin, offload.parameters: host",
        "offload.recompute: full, parallel.schedule: layer-major, offload.parameters: host",
        "offload.recompute: selective, offload.optimizer: host, optimizer.state: bf16",
        "offload.recompute: none, offload.optimizer: host, model.config.tie_word_embeddings: true"}) {
    const Planning planning(cluster, fmt::format("device: cpu, threads: 1, "
                                                 "model.config.hidden_size: 64, train.micro_batch: 3, {}",
                                                 keys));
    const Outcome outcome = planning.find(0.01).plans.at(0);
    Reporter silent;
    Ranks ranks(nullptr, silent);
    const Environment environment;
    const ModelInputs inputs(planning.job, environment, silent);
    const PreparedJob prepared(planning.problem.job_for(outcome.choice), Purpose::train, inputs, environment,
                               ranks);
    TierBytes taken = footprint_of(prepared.plan().programs, 0).total();
    taken[static_cast<int>(Tier::host)] += kProcessBytes;
    EXPECT_EQ(outcome.prediction.memory.at(0), taken) << keys;
  }
}

TEST(Simulator, CountsTwoCheckpointsInHostMemory) {
  const auto host_bytes = [](int every) {
    const std::string keys = fmt::format("{}, checkpoint.memory_every: {}", kPlain, every);
    return static_cast<double>(
        Planning(ideal_cluster(1, 1), keys).given().prediction.memory.at(0)[static_cast<int>(Tier::host)]);
  };
  EXPECT_NEAR((host_bytes(1) - host_bytes(0)) / (2 * 12 * (4 * kBlockWeights + 2 * 4096 * 1024)), 1, 0.01);
}

TEST(Simulator, TakesNoGradientsOfFrozenMatrices) {
  const Planning planning(ideal_cluster(1, 1), fmt::format("{}, model.lora: {{rank: 1}}", kPlain));
  const double frozen = 4 * (kBlockSeconds - kBlockProducts / 1e12) + 4.0 * 512 * 4096 * 1024 / 1e12;
  EXPECT_NEAR(planning.given().prediction.step_seconds / (8 * frozen), 1, 0.01);
}

// Where transfers take no time, only the engine's own estimate of idle time is left.
TEST(Simulator, RotatesSlotsOverAllRanks) {
  const Planning planning(ideal_cluster(1, 4),
                          fmt::format("{}, train.global_batch: 16, parallel.schedule: round-robin, "
                                      "parallel.wave: 4, offload.parameters: host",
                                      kPlain));
  const Outcome outcome = planning.given();
  const double work = 16 * (4 * kBlockSeconds + 6.0 * 512 * 4096 * 1024 / 1e12) / 4;
  EXPECT_NEAR(work / outcome.prediction.step_seconds,
              rotation_efficiency(planning.problem.scenario(outcome.choice).plan), 0.03);
}

TEST(Simulator, TracesEachActionWithinTheStep) {
  const Planning planning(ideal_cluster(2, 2, "1GB/s"),
                          fmt::format("{}, parallel.data: 2, parallel.pipeline: 2", kPlain));
  const Prediction prediction =
      try_choice(planning.given().choice, planning.problem, {.traces = true}).prediction;
  const Json trace = Json::parse(prediction.trace, "trace");
  int64_t spans = 0;
  double end = 0;
  for (const Json& event : *trace.find("traceEvents")->array()) {
    if (*event.find("ph")->string() != "X") continue;
    ++spans;
    end = std::max(end, *event.find("ts")->real() + *event.find("dur")->real());
  }
  EXPECT_EQ(spans, prediction.actions);
  EXPECT_NEAR(end / 1e6 / prediction.step_seconds, 1, 1e-6);
}

}  // namespace
}  // namespace strata::planner
