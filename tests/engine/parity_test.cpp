// Each family on each back end, against transformers and torch.optim.AdamW.

#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"
#include "engine/checkpoints/tools.h"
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

// The name, shape and dtype of each.
std::map<std::string, std::string> tensors_in(const fs::path& folder) {
  std::map<std::string, std::string> tensors;
  for (const StoredTensor& tensor : open_weight_file(folder / kWeightsName).tensors)
    tensors[tensor.name] = format_shape(tensor.shape) + tensor.type;
  return tensors;
}

TEST(Export, KeepsTheFormOfTheExperts) {
  for (const std::string name : {"qwen3_moe", "qwen3_5_moe", "mixtral", "gpt_oss", "gemma4_moe"}) {
    const fs::path source = "tests/references/" + name;
    for (const bool is_random : {false, true}) {
      SCOPED_TRACE(name + (is_random ? " from random weights" : ""));
      const TemporaryFolder folder;
      const Environment environment = {.hub = {.offline = true}, .cache_folder = folder.path() / "cache"};
      Job job = with(reference_job(name), "train.steps: 1");
      if (is_random) job.model = {.config_path = source / "model/config.json"};
      job.output = folder.path() / "run";
      Outcome outcome;
      train(job, environment, outcome);
      export_checkpoint({.checkpoint = job.output, .out = folder.path() / "out"}, environment, outcome);
      EXPECT_EQ(read_weights(folder.path() / "out"), read_weights(job.output / "model"));
      // Those files are fused, and save_pretrained would not have made them so.
      EXPECT_EQ(tensors_in(job.output / "model") == tensors_in(source / "final"),
                !is_random || name != "qwen3_5_moe");
    }
  }
}

TEST(Export, KeepsASigmoidRouterInFp32AndCarriesTheLayerForPrediction) {
  const TemporaryFolder folder;
  Job job = with(reference_job("glm4_moe"), "train.steps: 1, export.dtype: bf16");
  Outcome outcome;
  const ModelInputs inputs(job, {}, outcome);
  const std::optional<InitialWeights> weights = inputs.open_weights(outcome);
  ModelExport source = {.config = inputs.model().config, .parameters = inputs.model().parameters()};
  const std::string further = "model.layers.2.mlp.experts.0.down_proj.weight";
  source.parameters.push_back({further, {16, 6}});
  write_model(folder.path(), source, [&](const Parameter& parameter, int64_t first, std::span<float> values) {
    if (parameter.name != further) return weights.value().read(parameter, first, values);
    std::ranges::fill(values, 0.1F);
  });
  job.model.from = folder.path();
  job.output = folder.path() / "run";
  train(job, {.hub = {.offline = true}, .cache_folder = folder.path() / "cache"}, outcome);
  const auto tensors = tensors_in(job.output / "model");
  EXPECT_EQ(tensors.size(), tensors_in(folder.path()).size());
  for (const auto& [name, kind] : tensors)
    EXPECT_EQ(kind.ends_with("F32"), name == further || name.find(".mlp.gate.") != std::string::npos) << name;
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
