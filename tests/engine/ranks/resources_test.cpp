// Bytes sent and memory held, as measured in real runs, against theory.

#include <fstream>
#include <sstream>

#include "core/communicator.h"
#include "core/cpu/cpu_device.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

constexpr int kRanks = 4;

// A Llama with a vocabulary of 128, whose slabs have no padding but that of its norms.
struct Shape {
  int64_t width, layers;
  bool tied = false;

  int64_t block_elements() const { return layers * 16 * width * width; }
  int64_t table_elements() const { return (tied ? 1 : 2) * 128 * width; }

  Job job(const std::string& keys) const {
    Job job = job_with("deep_llama", "train: {global_batch: 16, micro_batch: 1, steps: 2}, " + keys);
    job.model.config = Json::Object{{"model_type", "llama"},       {"vocab_size", 128},
                                    {"hidden_size", width},        {"intermediate_size", 4 * width},
                                    {"num_hidden_layers", layers}, {"num_attention_heads", 4},
                                    {"tie_word_embeddings", tied}};
    job.data.eval.clear();
    return job;
  }
};

// Of one steady step, summed over the ranks. Known only on those that ran it.
double bytes_in_a_step(const Shape& shape, const std::string& layout) {
  double total = 0;
  on_ranks(kRanks, [&](Site& site) {
    Job job = shape.job("export.at_end: false, parallel: {" + layout + "}");
    run_at(site, job);
    const int64_t two_steps = site.bytes_sent.exchange(0);
    job.train.steps = 3;
    run_at(site, job);
    const int64_t own = site.bytes_sent - two_steps;
    Reporter reporter;
    for (const int64_t bytes : Ranks(site.environment.world, reporter).share(own))
      total += static_cast<double>(bytes);
  });
  return total;
}

TEST(Traffic, EqualsTheory) {
  constexpr Shape shape = {64, 4};
  // A gather or a reduce-scatter moves a slab once for each rank but one, and an all-reduce twice.
  const auto passes = [&](double of_blocks, double of_tables) {
    const double norms = 2 * 2048.0 * (shape.layers + 1), results = 2 * 2 * (1 + 2 * shape.layers + 3);
    return (kRanks - 1) * 4 *
           (of_blocks * shape.block_elements() + of_tables * shape.table_elements() + norms + results);
  };
  // The embedding's backward pass needs no weights, and the head's is fused with its forward pass.
  const std::pair<const char*, double> expected[] = {
      {"zero: 0", passes(2, 2)},
      {"zero: 1", passes(2, 2)},
      {"zero: 2, wave: 4", passes(2, 2)},
      {"zero: 3, wave: 4", passes(3, 2)},
      {"zero: 2, wave: 2", passes(1 + 2, 1 + 2)},
      {"zero: 3, wave: 2", passes(2 * 3, 2 * 2)},
      {"zero: 3, schedule: 1f1b", passes(4 * 3, 4 * 2)},
      // Each pair moves a slab once, and both halves are summed across the pairs.
      {"zero: 3, wave: 4, shard_group: 2", passes((2 * 3 + 2) / 3.0, (2 * 2 + 2) / 3.0)}};
  for (const auto& [layout, bytes] : expected) {
    const double measured = bytes_in_a_step(shape, layout);
    if (started_rank() == 0) {
      EXPECT_NEAR(measured, bytes, 0.5) << layout;
    }
  }
}

// It is gathered for both its users, and its gradient is reduced once.
TEST(Traffic, OfATiedModelUnderZero3IsOneAndAHalfTimesDataParallelisms) {
  constexpr Shape shape = {64, 4, true};
  const double plain = bytes_in_a_step(shape, "zero: 0"), sharded = bytes_in_a_step(shape, "zero: 3");
  const double slabs = (kRanks - 1) * 4 * 2.0 * (shape.block_elements() + shape.table_elements());
  if (started_rank() == 0) {
    EXPECT_DOUBLE_EQ(sharded - plain, slabs / 2);
  }
}

int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  int64_t kib = 0;
  status >> kib;
  return kib * 1024;
}

TEST(Memory, PeaksAtTheRanksShareOfTheStateFromLoadingToExport) {
  constexpr Shape shape = {256, 32};
  const auto fp32_bytes = static_cast<double>(4 * shape.block_elements());
  // Weights, gradients and two moments.
  const std::pair<int, double> expected[] = {
      {0, 4}, {1, 2 + 2.0 / kRanks}, {2, 1 + 3.0 / kRanks}, {3, 4.0 / kRanks}};
  for (const auto& [zero, slabs] : expected) {
    on_ranks(kRanks, [&, zero = zero, slabs = slabs](Site& site) {
      Job job = shape.job("offload.recompute: full, parallel: {zero: " + std::to_string(zero) + "}");
      job.train.global_batch = kRanks;
      job.output = site.folder / "run";
      std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
      const int64_t before = status_bytes("VmRSS:");
      Observer observer;
      train(job, site.environment, observer);
      // The rest is two blocks in flight, activations and the pieces of the export.
      const double peak = static_cast<double>(status_bytes("VmHWM:") - before) / fp32_bytes;
      EXPECT_GT(peak, slabs - 0.1) << "ZeRO-" << zero;
      EXPECT_LT(peak, slabs + 0.35) << "ZeRO-" << zero;
    });
  }
}

// Weights of zero tie all experts, so the first rank gets every token of all four.
TEST(Memory, StaysWithinTheArenasWithAForcedRouter) {
  on_ranks(kRanks, [&](Site& site) {
    std::string row = R"({"input_ids": [1)";
    for (int token = 1; token < 64; ++token) row += ", 2";
    if (started_rank() == 0) std::ofstream(site.folder / "rows.jsonl") << row << "]}\n";
    site.environment.world->ranks().barrier();
    Job job = job_with(
        "deep_moe",
        "model.config: {model_type: qwen3_moe, vocab_size: 4096, hidden_size: 32, intermediate_size: 8, "
        "num_hidden_layers: 1, num_attention_heads: 1, num_key_value_heads: 1, num_experts: 8, "
        "num_experts_per_tok: 1, moe_intermediate_size: 1024, initializer_range: 0}, "
        "parallel: {expert: 4, zero: 0}, train: {steps: 1, global_batch: 64, micro_batch: 16}, "
        "data: {sequence_length: 64, eval: []}, export.at_end: false");
    job.data.train = site.folder / "rows.jsonl";
    job.output = site.folder / "run";
    Outcome outcome;
    Ranks ranks(site.environment.world, outcome);
    const ModelInputs inputs(job, site.environment, outcome);
    const TierBytes arenas =
        arena_bytes(PreparedJob(job, Purpose::train, inputs, site.environment, ranks).plan().programs);
    std::ofstream("/proc/self/clear_refs") << "5";
    const int64_t before = status_bytes("VmRSS:");
    train(job, site.environment, outcome);
    EXPECT_EQ(outcome.steps.at(0).routing.layers.at(0).load, 8);
    // The rows beyond its first round would take 40 MiB more.
    EXPECT_LT(status_bytes("VmHWM:") - before, arenas[0] + arenas[1] + 12 * kMiB);
  });
}

// The inode and size of this process's shared memory, or zeros.
std::array<int64_t, 2> shared_mapping() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:strata") == std::string::npos) continue;
    int64_t first = 0, end = 0, inode = 0;
    std::string skipped;
    std::istringstream(line) >> std::hex >> first >> skipped;
    end = std::stoll(skipped.substr(1), nullptr, 16);
    std::istringstream(line) >> skipped >> skipped >> skipped >> skipped >> inode;
    return {inode, end - first};
  }
  return {};
}

TEST(RoundRobin, MapsTheWeightsOnceAndSendsNoState) {
  static constexpr Shape kShape = {256, 4};
  struct Watcher : Observer {
    void step_finished(const StepMetrics& /*metrics*/) override { mapping = shared_mapping(); }
    std::array<int64_t, 2> mapping = {};
  };
  on_ranks(kRanks, [](Site& site) {
    Job job = kShape.job(
        "export.at_end: false, offload.recompute: full, parallel: {schedule: round-robin, wave: 4}");
    job.train.global_batch = 4;
    job.output = site.folder / "run";
    Watcher watcher;
    train(job, site.environment, watcher);
    Reporter reporter;
    for (const auto& mapping : Ranks(site.environment.world, reporter).share(watcher.mapping))
      EXPECT_EQ(mapping, watcher.mapping);
    const auto weight_bytes = static_cast<double>(4 * (kShape.block_elements() + kShape.table_elements()));
    EXPECT_NEAR(watcher.mapping[1], weight_bytes, 0.01 * weight_bytes);
    EXPECT_EQ(shared_mapping()[1], 0);
    EXPECT_LT(site.bytes_sent, weight_bytes / kShape.layers / 2) << "which is half a block";
  });
}

TEST(Messages, MayPassTwoGiB) {
  on_ranks(2, [](Site& site) {
    constexpr int64_t kCount = (int64_t{1} << 29) + 1001;
    const auto device = open_cpu_device({.threads = 1});
    const auto arena = device->allocate(Tier::device, 4 * kCount);
    const auto pair = open_communicator(*device, site.environment.world->ranks().split(0, 0));
    const auto stream = device->create_stream(StreamKind::exchange);
    const Tensor whole = Tensor::vector(arena->bytes().data(), DType::i32, kCount);
    const int32_t marked[] = {0, 1 << 28, (1 << 29) - 1, 1 << 29, kCount - 1};
    for (const int32_t index : marked) whole.as<int32_t>()[index] = pair->rank() == 0 ? index + 1 : -1;

    const int64_t shares[] = {kCount, 0};
    pair->all_gather(pair->rank() == 0 ? whole : Tensor(), whole, *stream, shares);
    stream->synchronize();
    for (const int32_t index : marked) EXPECT_EQ(whole.as<int32_t>()[index], index + 1);
  });
}

}  // namespace
}  // namespace strata
