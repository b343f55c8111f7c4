// A checkpoint passes from layout to layout.

#include <fmt/core.h>

#include <sstream>

#include "checkpoint/folder.h"
#include "engine/checkpoints/tools.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

struct Stop {
  int ranks;
  std::string keys;
};

// Every rank gets the first one's folder.
fs::path shared_path(const TemporaryFolder& folder) {
  fs::path path;
  on_ranks(started_ranks(), [&](Site& site) {
    path = site.environment.world->ranks().all_gather(folder.path().string()).front();
  });
  return path;
}

Outcome train_in(const fs::path& output, int ranks, Job job) {
  Outcome outcome;
  job.output = output;
  on_ranks(ranks, [&](Site& site) {
    site.environment.shared_memory_folder = output.parent_path() / "shm";
    train(job, site.environment, outcome);
  });
  return outcome;
}

// Steps of twelve rows, of which every second has no target, and so changes no state.
std::string rows_with_idle_steps() {
  std::istringstream rows(contents_of("tests/references/rows.jsonl"));
  std::string text, row;
  for (int number = 0; number < 72; ++number) {
    const bool is_idle = number / 12 % 2 == 1;
    if (!is_idle) std::getline(rows, row);
    text += (is_idle ? R"({"input_ids": [1, 2], "labels": [-100, -100]})" : row) + '\n';
  }
  return text;
}

double largest_of(const std::string& kind, const fs::path& saved) {
  const Inspection inspection = inspect_checkpoint(saved);
  double largest = 0;
  for (size_t i = 0; i < inspection.statistics.size(); ++i) {
    if (inspection.manifest.tensors[i].kind == kind)
      largest = std::max(
          {largest, -double{inspection.statistics[i].least}, double{inspection.statistics[i].greatest}});
  }
  return largest;
}

// Each layout loads what the one before it saved, saves it again after an idle step, and takes a real step,
// which must be that of one process.
void expect_to_pass_through(const std::string& model, const std::string& what, double tolerance,
                            const std::vector<Stop>& stops, bool rounds_moments = false) {
  const TemporaryFolder own;
  own.write("rows.jsonl", rows_with_idle_steps());
  const fs::path folder = shared_path(own);
  const auto job = [&](const std::string& keys) {
    Job result = job_with(model, what + ", " + keys);
    result.data.train = folder / "rows.jsonl";
    result.data.eval.clear();
    result.train.steps = 2 * std::ssize(stops);
    return result;
  };
  const Outcome expected = started_rank() == 0 ? run(job("checkpoint.every: 0")) : Outcome();
  for (int64_t number = 0; number < std::ssize(stops); ++number) {
    const auto& [ranks, keys] = stops[number];
    SCOPED_TRACE(keys);
    const int64_t last = 2 * number + 1;
    const Outcome outcome = train_in(
        folder / "run", ranks, job(fmt::format("{}, train.stop_after: {}, checkpoint.every: 1", keys, last)));
    if (started_rank() != 0 || number == 0) continue;
    const auto saved = [&](int64_t step) {
      return folder / "run/checkpoints" / checkpoint::name_of_step(step);
    };
    for (const Comparison::Tensor& tensor : compare_checkpoints(saved(last - 2), saved(last - 1)).tensors) {
      // The widest step between the 8-bit levels is 0.9 / 64 of a block's scale.
      EXPECT_TRUE(rounds_moments && tensor.kind != checkpoint::kWeights &&
                  tensor.greatest <= 0.9 / 64 * largest_of(tensor.kind, saved(last - 2)))
          << tensor.kind << " of " << tensor.name << " has changed by " << tensor.greatest;
    }
    const StepMetrics &got = outcome.steps.at(1), &wanted = expected.steps.at(last - 1);
    EXPECT_NEAR(got.loss, wanted.loss, tolerance * wanted.loss);
    EXPECT_NEAR(got.grad_norm, wanted.grad_norm, 10 * tolerance * wanted.grad_norm);
  }
  on_ranks(1, [](Site& /*site*/) {});  // the first rank's folder goes last
}

TEST(Resharding, TiedAndTransposedMatrices) {
  expect_to_pass_through(
      "deep_gpt2", "train.precision: fp32", 1e-5,
      {{4, "parallel: {zero: 3}"},
       {3, "parallel: {zero: 0}, checkpoint.memory_every: 1"},
       {4, "parallel: {tensor: 2, pipeline: 2}"},
       {3, "parallel: {schedule: round-robin, wave: 4}, checkpoint.memory_every: 1"},
       {1, "offload: {parameters: nvme, gradients: nvme, optimizer: nvme}"},
       {6, "parallel: {tensor: 3, zero: 1}, offload: {optimizer: host}"},
       {8,
        "parallel: {zero: 2, schedule: 1f1b, stages: [{layers: 4, ranks: [4, 5, 6, 7], tensor: 2}, {layers: "
        "2, "
        "ranks: [0]}, {layers: 0, ranks: [1, 2, 3], tensor: 3}]}"},
       {3, "parallel: {stages: [{ranks: [2, 0, 1], batch_shares: [0.5, 0.25, 0], state_shares: [0, 1, 4]}]}"},
       {4, "parallel: {zero: 1, shard_group: 2}, offload: {parameters: host, optimizer: nvme}"}});
}

// Gates that alternate with queries, a table that is spread over the blocks, and sections of one matrix.
TEST(Resharding, NewerFamilies) {
  for (const char* family : {"qwen3_5", "gemma4", "phi3", "lfm2"}) {
    SCOPED_TRACE(family);
    expect_to_pass_through(family, "train.precision: fp32", 1e-5,
                           {{4, "parallel: {tensor: 2, zero: 3}"},
                            {3, "parallel: {pipeline: 3}, offload: {parameters: nvme, optimizer: host}"},
                            {2, "parallel: {tensor: 2}"}});
  }
}

TEST(Resharding, ExpertsOnAnyDegree) {
  expect_to_pass_through("deep_moe", "train.precision: fp32", 1e-5,
                         {{4, "parallel: {expert: 4}"},
                          {6, "parallel: {expert: 3, zero: 1}, offload.optimizer: nvme"},
                          {1, "offload: {parameters: nvme, gradients: nvme, optimizer: nvme}"},
                          {8, "parallel: {expert: 2, tensor: 2, pipeline: 2}, checkpoint.memory_every: 1"},
                          {3, "parallel: {schedule: round-robin}"},
                          {2, "parallel: {expert: 2, stages: [{ranks: [0, 1], batch_shares: [1, 2]}]}"}});
}

TEST(Resharding, LoraAdapters) {
  expect_to_pass_through("deep_gpt2", "model.lora.rank: 3", 1e-5,
                         {{4, "parallel: {tensor: 2, zero: 3}"},
                          {3, "parallel: {schedule: round-robin}"},
                          {2, "parallel: {pipeline: 2}, offload: {parameters: nvme, optimizer: host}"}});
}

TEST(Resharding, MasterWeights) {
  expect_to_pass_through(
      "deep_llama", "train.precision: bf16", 1e-2,
      {{6, "parallel: {tensor: 3, zero: 3}"},
       {4, "parallel: {pipeline: 2, zero: 2, schedule: interleaved}, offload.optimizer: nvme"},
       {4, "parallel: {tensor: 2, zero: 1}, offload.parameters: nvme"},
       {2, "parallel: {schedule: round-robin}, offload.optimizer: host"},
       {1, "parallel: {}"}});
}

TEST(Resharding, CoreStateInBf16) {
  expect_to_pass_through("qwen3", "train.precision: bf16, optimizer.state: bf16", 1e-2,
                         {{2, "parallel: {tensor: 2}, checkpoint.memory_every: 1"},
                          {3, "parallel: {zero: 1}, offload.optimizer: host"},
                          {2, "parallel: {pipeline: 2}"}});
}

// Tensor parallelism forms other blocks, and the other layouts only deal the same ones out.
TEST(Resharding, StateIn8Bits) {
  expect_to_pass_through("deep_gpt2", "optimizer.state: int8", 1e-4,
                         {{3, "parallel: {zero: 3}, checkpoint.memory_every: 1"},
                          {4, "parallel: {pipeline: 2, zero: 1}, offload.optimizer: nvme"},
                          {2, "parallel: {schedule: round-robin}"},
                          {3, "parallel: {zero: 0}"}});
  expect_to_pass_through(
      "deep_moe", "optimizer.state: int8", 1e-3,
      {{2, "parallel: {tensor: 2}"}, {4, "parallel: {expert: 2, zero: 1}"}, {2, "parallel: {tensor: 2}"}},
      /*rounds_moments=*/true);
}

TEST(Export, ThatRanksShareOutHasTheBytesOfTheCheckpoints) {
  const TemporaryFolder own;
  const fs::path folder = shared_path(own);
  Job job = job_with("deep_gpt2", "parallel: {tensor: 2, zero: 3}, train.steps: 1, data.eval: auto");
  job.output = folder / "run";
  on_ranks(6, [&](Site& site) {
    site.environment.shard_bytes = 20'000;
    Outcome outcome;
    train(job, site.environment, outcome);
  });
  if (started_rank() == 0) {
    Reporter reporter;
    export_checkpoint({job.output, ExportRequest::Format::hugging_face, folder / "whole"}, {}, reporter);
    EXPECT_TRUE(
        mentions(contents_of(job.output / "model/model.safetensors.index.json"), {"model-00007-of-"}));
    EXPECT_TRUE(read_weights(job.output / "model") == read_weights(folder / "whole"));
  }
  on_ranks(1, [](Site& /*site*/) {});
}

TEST(Resharding, NoneAtAllKeepsEveryBit) {
  const TemporaryFolder own;
  const fs::path folder = shared_path(own);
  Job job = job_with("deep_qwen3",
                     "parallel: {tensor: 2, pipeline: 2, zero: 2}, train: {steps: 4, precision: bf16}");
  train_in(folder / "straight", 8, job);
  job.train.stop_after = 2;
  for (int start = 0; start < 2; ++start) train_in(folder / "cut", 8, job);
  EXPECT_TRUE(same_state(folder / "cut", folder / "straight"));
  on_ranks(1, [](Site& /*site*/) {});
}

// The next step's balancing loss needs the frequencies of the step before the stop.
TEST(Resharding, ExpertsKeepEveryBitWhateverIsRecomputed) {
  const TemporaryFolder own;
  const fs::path folder = shared_path(own);
  const Job job =
      job_with("deep_moe", "parallel: {expert: 4}, train: {steps: 3, precision: bf16, micro_batch: 2}");
  train_in(folder / "straight", 4, job);
  for (const char* keys :
       {"train.stop_after: 1, offload.recompute: full", "train.stop_after: 2, offload.recompute: selective",
        "offload: {parameters: nvme, gradients: host, optimizer: nvme, recompute: full}"})
    train_in(folder / "cut", 4, with(job, keys));
  EXPECT_TRUE(same_state(folder / "cut", folder / "straight"));
  on_ranks(1, [](Site& /*site*/) {});
}

}  // namespace
}  // namespace strata
