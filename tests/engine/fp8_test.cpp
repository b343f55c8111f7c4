#include <cmath>

#include "core/cpu/cpu_device.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

struct Fp8Case {
  std::string name, config, keys;
};

class InFp8 : public testing::TestWithParam<Fp8Case> {};

TEST_P(InFp8, TracksBf16AndKeepsItsBitsUnderRecomputationAndOffloading) {
  const Job job = with(fp8_job(GetParam().config), "train.micro_batch: 2, " + GetParam().keys);
  const Outcome plain = run(with(job, "train.precision: bf16"));
  const Outcome first = run(with(job, "offload.recompute: none"));
  EXPECT_NE(first.steps[0].loss, plain.steps[0].loss);
  expect_fp8_close(first, plain, job);
  for (uint64_t seed = 0;
       const char* keys : {"offload: {recompute: selective, activations: nvme}",
                           "offload: {recompute: full, parameters: host, optimizer: host}"}) {
    expect_same_bits(run(with(job, keys), open_cpu_device({.threads = 2, .disturbance_seed = ++seed}).get()),
                     first);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , InFp8,
    testing::Values(Fp8Case{"Biases", "model_type: qwen2"},
                    Fp8Case{"NormsAfterBranches", "model_type: gemma2, head_dim: 8"},
                    Fp8Case{"Lora", "model_type: llama", "model.lora.rank: 4"},
                    Fp8Case{"SomeFrozen", "model_type: llama", "model.freeze: ['*.k_proj', '*.down_proj']"},
                    Fp8Case{"SharedExpert",
                            "model_type: qwen2_moe, num_experts: 4, num_experts_per_tok: 4, "
                            "moe_intermediate_size: 16, shared_expert_intermediate_size: 32"}),
    [](const auto& info) { return info.param.name; });

TEST(Fp8, LeavesLayersOfOtherSizesInBf16AndSaysSo) {
  const Job job = with(reference_job("qwen3"), "train: {steps: 2, precision: fp8}");  // its width is 20
  const Outcome outcome = run(job);
  expect_same_bits(outcome, run(with(job, "train.precision: bf16")));
  EXPECT_TRUE(outcome.facts.at("fp8").starts_with("0%"));
  EXPECT_TRUE(run(fp8_job()).facts.at("fp8").starts_with("100%"));
}

TEST(Fp8, PrintsTheHeldOutLossOfTheExportedModel) {
  const TemporaryFolder folder;
  const Environment environment = {.cache_folder = folder.path() / "cache"};
  Job job = fp8_job();
  job.data.eval = job.data.train;
  job.output = folder.path() / "run";
  Outcome outcome;
  train(job, environment, outcome);
  job.model = {.from = job.output / "model"};
  for (const char* keys : {"train.precision: bf16", "train.precision: fp8"})
    EXPECT_EQ(evaluate(with(job, keys), environment, outcome).loss, outcome.evaluations.at(4).loss);
}

// Only the micro-batch's largest value decides which others are too small for FP8.
TEST(Fp8, HardlyDependsOnTheMicroBatch) {
  const Job job = with(fp8_job(), "train.steps: 1");
  const StepMetrics whole = run(with(job, "train.micro_batch: 4")).steps.at(0),
                    cut = run(with(job, "train.micro_batch: 1")).steps.at(0);
  EXPECT_NEAR(cut.loss / whole.loss, 1, 1e-4);
  EXPECT_NEAR(cut.grad_norm / whole.grad_norm, 1, 1e-3);
}

TEST(Fp8, SkipsOnlyTheStepThatIsNotFinite) {
  const TemporaryFolder folder;
  const Outcome outcome = run(with(poisoned_job(folder, {3, 9, 7}, "phi3"), "train.precision: fp8"));
  ASSERT_FALSE(outcome.facts.at("fp8").starts_with("0%"));
  ASSERT_EQ(outcome.steps.size(), 3);
  for (size_t i = 0; i < 3; ++i) EXPECT_EQ(std::isfinite(outcome.steps[i].loss), i != 1);
}

}  // namespace
}  // namespace strata
