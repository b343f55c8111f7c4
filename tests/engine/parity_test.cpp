// Each family on each back end, against transformers and torch.optim.AdamW.

#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

class Parity : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [back_end, name] = GetParam();
    if (back_end == "Gpu" && !has_nvidia_driver()) GTEST_SKIP() << "no NVIDIA driver";
    device_ = back_end == "Cpu" ? open_cpu_device({.threads = 2})
                                : open_cuda_device({.emulated = back_end == "Emulated"});
    job_ = reference_job(name);

    const std::filesystem::path folder = "tests/references/" + name;
    const Json expected = Json::read(folder / "expected.json");
    reference_ = steps_in(expected);
    reference_.weights = read_weights(folder / "final");
    held_out_loss_ = *expected.find("eval_loss")->real();
  }

  std::unique_ptr<Device> device_;
  Job job_;
  Outcome reference_;
  double held_out_loss_ = 0;
};

TEST_P(Parity, Fp32MatchesTransformers) {
  job_.data.eval = job_.data.train;
  const Outcome outcome = run(job_, device_.get());
  expect_close(outcome, reference_);
  EXPECT_NEAR(outcome.evaluations.at(0).loss, held_out_loss_, 1e-5 * held_out_loss_);
  EXPECT_LT(outcome.evaluations.at(10).loss, held_out_loss_);
}

TEST_P(Parity, Bf16TracksTransformersInFp32) {
  job_.train.precision = DType::bf16;
  job_.train.micro_batch = 3;
  job_.offload.recompute = Recompute::selective;
  expect_bf16_close(run(job_, device_.get()), reference_, job_);
}

TEST_P(Parity, CachedKeysGiveTheLogitsOfTheWholeSequence) {
  job_.train.global_batch = 1;
  LoneJob lone{job_, Purpose::predict, {.device = device_.get()}};
  const std::unique_ptr<Engine> engine = lone.prepared.start(lone.prepared.open_weights());
  const auto logits_after = [&](int32_t count) {
    Sequence sequence = {.targets = std::vector(count, kNoTarget), .lengths = {count}};
    for (int32_t i = 0; i < count; ++i) sequence.tokens.push_back(i * i % 67);
    const std::span<const float> logits = engine->next_logits(sequence);
    return std::vector(logits.begin(), logits.end());
  };
  const std::vector<float> whole = logits_after(24);
  for (int32_t count = 17; count < 24; ++count) logits_after(count);
  const std::vector<float> cached = logits_after(24);
  EXPECT_NE(cached, whole) << "other kernels round otherwise";
  for (size_t i = 0; i < whole.size(); ++i) EXPECT_NEAR(cached[i], whole[i], 1e-4);
}

TEST(Export, KeepsTheDeltaRulesRatesInFp32) {
  const TemporaryFolder folder;
  Job job = with(reference_job("qwen3_5"), "train.steps: 1, export.dtype: bf16");
  job.output = folder.path() / "run";
  Outcome outcome;
  train(job, {.hub = {.offline = true}, .cache_folder = folder.path() / "cache"}, outcome);
  const WeightFile file = open_weight_file(job.output / "model" / kWeightsName);
  for (const StoredTensor& tensor : file.tensors) {
    const bool is_wide = tensor.name.ends_with("A_log") || tensor.name.ends_with("linear_attn.norm.weight");
    EXPECT_EQ(tensor.type, is_wide ? "F32" : "BF16") << tensor.name;
  }
}

INSTANTIATE_TEST_SUITE_P(NewerFamilies, Parity,
                         testing::Combine(testing::ValuesIn(kBackEnds), testing::ValuesIn(kNewerFamilies)),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

INSTANTIATE_TEST_SUITE_P(Families, Parity,
                         testing::Combine(testing::ValuesIn(kBackEnds),
                                          testing::Values("gpt2", "llama2", "llama3", "llama_linear",
                                                          "llama_yarn", "mistral", "qwen2", "qwen3")),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

}  // namespace
}  // namespace strata
