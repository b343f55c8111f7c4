// LoRA against PEFT, and frozen tensors, the z-loss and optimizer.no_decay against PyTorch: see
// make_tuning_references.py.

#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"
#include "engine/checkpoints/tools.h"
#include "models/files/adapter.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

fs::path folder_of(const std::string& name) {
  return "tests/references/tuning/" + name;
}

// Each trained row is a tensor of its own, as files have them in any order.
Weights adapter_in(const fs::path& folder) {
  const StoredAdapter adapter = open_adapter(folder);
  Weights weights = read_weights(adapter.files);
  for (const auto& [module, ids] : adapter.token_order) {
    const std::vector<float> rows =
        weights.extract("base_model.model." + module + std::string(kTokenRows)).mapped();
    const int64_t width = std::ssize(rows) / std::ssize(ids);
    for (auto row = rows.begin(); const int32_t id : ids) {
      weights[module + "." + std::to_string(id)].assign(row, row + width);
      row += width;
    }
  }
  return weights;
}

Job lora_job(const std::string& model, const Job::Lora& lora) {
  Job job = reference_job(model);
  job.model.lora = lora;
  return job;
}

class Tuned : public testing::Test {
 protected:
  Outcome train_into(const std::string& name, Job job, Device* device = nullptr) const {
    job.output = folder.path() / name;
    Outcome outcome;
    train(job, {.hub = {.offline = true}, .cache_folder = folder.path() / "cache", .device = device},
          outcome);
    return outcome;
  }

  TemporaryFolder folder;
};

class TunedParity : public Tuned, public testing::WithParamInterface<std::tuple<std::string, std::string>> {};

TEST_P(TunedParity, MatchesItsPeer) {
  const auto& [back_end, name] = GetParam();
  if (back_end == "Gpu" && !has_nvidia_driver()) GTEST_SKIP() << "no NVIDIA driver";
  const auto device = back_end == "Cpu" ? open_cpu_device({.threads = 2, .disturbance_seed = 1})
                                        : open_cuda_device({.emulated = back_end == "Emulated"});
  const Json stored = Json::read(folder_of(name) / "expected.json");
  Job job = reference_job(*stored.find("model")->string());
  job.train.router_bias_rate.reset();  // an adapter leaves the bias alone
  Outcome expected = steps_in(stored);
  expected.weights = untrained(job);

  if (const Json* keys = stored.find("keys")) {
    for (const auto& [key, value] : *keys->object()) job = with(job, key + ": " + value.dump(1));
  }
  const Json* patterns = stored.find("freeze");
  for (const Json& pattern : patterns == nullptr ? Json::Array() : *patterns->array())
    job.model.freeze.push_back(*pattern.string());
  if (patterns == nullptr) job.model.lora = {.from = folder_of(name) / "adapter"};
  Outcome actual = train_into("run", job, device.get());
  actual.weights = read_weights(folder.path() / "run/model");

  const Weights changed = read_weights(folder_of(name) / (patterns == nullptr ? "merged" : "final"));
  for (auto& [tensor, values] : expected.weights) {
    if (changed.contains(tensor)) values = changed.at(tensor);
    EXPECT_TRUE(changed.contains(tensor) || values == actual.weights.at(tensor)) << tensor << " has moved";
  }
  expect_close(actual, expected);
  if (patterns != nullptr) return;
  actual.weights = adapter_in(folder.path() / "run/adapter");
  expected.weights = adapter_in(folder_of(name) / "final");
  expect_close(actual, expected);
}

INSTANTIATE_TEST_SUITE_P(
    Cases, TunedParity,
    testing::Combine(testing::ValuesIn(kBackEnds),
                     testing::Values("lora_gpt2", "lora_llama3", "lora_qwen3", "tokens_llama2",
                                     "tokens_llama3", "freeze_gpt2", "freeze_qwen2", "lora_qwen3_5",
                                     "lora_gemma2", "lora_gemma3", "lora_gemma4", "lora_ministral3",
                                     "lora_phi3", "lora_lfm2", "lora_olmo2", "lora_olmo3", "lora_granite",
                                     "lora_smollm3", "lora_qwen3_moe", "lora_qwen2_moe", "lora_qwen3_5_moe",
                                     "lora_qwen3_next", "lora_mixtral", "lora_olmoe", "lora_gpt_oss",
                                     "lora_deepseek_v3", "lora_glm4_moe", "lora_glm4_moe_lite",
                                     "lora_gemma4_moe", "lora_nf4_llama", "lora_mxfp4_gpt_oss",
                                     "lora_fp8_deepseek_v3", "z_loss_gemma2", "z_loss_granite")),
    [](const auto& info) { return std::get<0>(info.param) + "_" + std::get<1>(info.param); });

TEST_F(Tuned, NewAdaptersStartAsTheModelAndLearn) {
  Job job = lora_job("qwen2", {.rank = 4, .targets = {"q_proj", "0.mlp.down_proj"}});
  job.data.eval = job.data.train;
  job.export_.merge = false;
  const Outcome outcome = train_into("run", job);
  const double before = *Json::read("tests/references/qwen2/expected.json").find("eval_loss")->real();
  EXPECT_NEAR(outcome.evaluations.at(0).loss, before, 1e-5 * before);
  EXPECT_LT(outcome.evaluations.at(10).loss, before - 1e-3);
  EXPECT_FALSE(fs::exists(folder.path() / "run/model"));
  EXPECT_TRUE(
      mentions(Json::read(folder.path() / "run/adapter" / kAdapterConfigName).dump(),
               {R"("r":4,"lora_alpha":8,)", R"(["model.layers.0.mlp.down_proj","q_proj"])", "/qwen2/model"}));

  job.model.lora = {.from = folder.path() / "run/adapter"};
  EXPECT_EQ(train_into("again", job).evaluations.at(0).loss, outcome.evaluations.at(10).loss);
}

TEST_F(Tuned, AdaptersOfExpertsComeBackFromTheirFolderAndFromACheckpoint) {
  const struct {
    const char* model;
    Job::Lora lora;
    const char* targets;
  } rows[] = {{"gpt_oss", {.rank = 2}, R"("target_parameters":["experts.down_proj","experts.gate_up_proj"])"},
              {"qwen2_moe", {.rank = 2, .experts = false}, R"("shared_expert.up_proj","v_proj"]})"},
              {"mixtral",
               {.rank = 2, .targets = {"gate_proj", "up_proj"}},
               R"([],"target_parameters":["experts.gate_up_proj"])"},
              {"olmoe",
               {.rank = 2, .targets = {"1.mlp.experts.down_proj"}},
               R"(["model.layers.1.mlp.experts.down_proj"])"},
              {"qwen3_moe",
               {.from = folder_of("lora_qwen3_moe") / "adapter"},
               R"("rank_pattern":{".*\\.gate_up_proj":4})"}};
  for (const auto& [model, lora, targets] : rows) {
    SCOPED_TRACE(model);
    Job job = with(lora_job(model, lora), "train.steps: 2");
    job.data.eval = job.data.train;
    const double loss = train_into(model, job).evaluations.at(2).loss;
    const fs::path run = folder.path() / model;
    EXPECT_TRUE(mentions(Json::read(run / "adapter" / kAdapterConfigName).dump(), {targets}));
    Reporter reporter;
    export_checkpoint({run, ExportRequest::Format::peft, run / "peft"}, {}, reporter);
    export_checkpoint({.checkpoint = run, .out = run / "hf"}, {}, reporter);
    EXPECT_EQ(adapter_in(run / "peft"), adapter_in(run / "adapter"));
    EXPECT_EQ(read_weights(run / "hf"), read_weights(run / "model"));
    job.model.lora = {.from = run / "adapter"};
    EXPECT_EQ(train_into(model + std::string("-again"), job).evaluations.at(0).loss, loss);
  }
}

TEST_F(Tuned, RefusesTargetsThatExpertsCannotHave) {
  const auto with_lora = [](const Job::Lora& lora) { return [lora] { run(lora_job("qwen2_moe", lora)); }; };
  EXPECT_TRUE(refused(with_lora({.targets = {"up_proj"}}), {"experts.up_proj", "model.lora.experts"}));
  EXPECT_TRUE(refused(with_lora({.targets = {"gate"}}), {"'gate'"}));
  EXPECT_TRUE(refused(with_lora({.targets = {"shared_expert_gate"}}), {"'shared_expert_gate'"}));
  EXPECT_TRUE(refused(with_lora({.targets = {"gate_up_proj"}, .experts = false}), {"experts: false"}));
  Job::Lora stored = {.from = folder_of("lora_qwen2_moe") / "adapter"};
  stored.experts = false;
  EXPECT_TRUE(refused(with_lora(stored), {"its own targets"}));
}

TEST_F(Tuned, RecomputationChangesNoBitAndBf16StaysClose) {
  Job job = lora_job("llama3", {.from = folder_of("lora_llama3") / "adapter"});
  const Outcome in_fp32 = run(job);
  job.train.precision = DType::bf16;
  const Outcome kept = run(job);
  for (size_t i = 0; i < kept.steps.size(); ++i)
    EXPECT_NEAR(kept.steps[i].loss, in_fp32.steps[i].loss, 0.01 * in_fp32.steps[i].loss);
  for (const Recompute recompute : {Recompute::selective, Recompute::full}) {
    job.offload.recompute = recompute;
    expect_same_bits(run(job), kept);
  }
}

TEST_F(Tuned, FrozenWeightsTakeTwoBytesAndNoGradientWork) {
  Job job = reference_job("llama2");
  job.train.precision = DType::bf16;
  job.model.freeze = {"model.embed_tokens", "model.layers.0", "*_proj", "lm_head"};
  LoneJob lone{job};
  const Program& step = lone.prepared.plan().programs.at(1);
  for (int group = 0; group < std::ssize(lone.inputs.model().groups); ++group) {
    int64_t bytes = 0;
    for (const Buffer& buffer : step.buffers)
      bytes += buffer.persistent && buffer.owner == group ? buffer.bytes : 0;
    const ParameterGroup& slab = lone.inputs.model().groups[group];
    EXPECT_EQ(bytes, slab.elements() * (slab.frozen() ? 2 : 18));
  }
  for (const Action& action : step.actions) {
    EXPECT_NE(action.kind, ActionKind::backward_weights);
    EXPECT_TRUE(action.kind != ActionKind::backward_input || action.unit == 2) << to_text(action);
  }
}

TEST_F(Tuned, ExportsFrozenTensorsWithAllTheirBits) {
  Job job = reference_job("gpt2");
  const Weights source = untrained(job);
  job.train.precision = DType::bf16;
  job.model.freeze = {"transformer.h.1"};
  const Weights trained = run(job).weights;
  for (const auto& [name, values] : source)
    EXPECT_EQ(trained.at(name) == values, name.starts_with("transformer.h.1.")) << name;
}

TEST_F(Tuned, RefusesWhatMatchesNothingOrCannotBeTrained) {
  const auto freezing = [](const char* pattern) {
    return [pattern] {
      Job job = reference_job("gpt2");
      job.model.freeze = {pattern};
      run(job);
    };
  };
  EXPECT_TRUE(refused(freezing("model.embed_tokens.*"),
                      {"model.freeze", "matches no tensor", "transformer.wte.weight"}));
  EXPECT_TRUE(refused(freezing("lm_head"), {"head is its embedding"}));
  EXPECT_TRUE(refused(freezing("*"), {"nothing to train"}));
  EXPECT_TRUE(refused(freezing("*.c_fc.weight"), {"not its bias", "Freeze transformer.h.0.mlp.c_fc"}));
  EXPECT_TRUE(refused([] { run(lora_job("gpt2", {.targets = {"q_proj"}})); },
                      {"'q_proj'", "c_attn, c_fc or c_proj"}));
  EXPECT_TRUE(
      refused([] { run(lora_job("llama3", {.rank = 5, .from = folder_of("lora_llama3") / "adapter"})); },
              {"a rank of 4"}));
  EXPECT_TRUE(refused([] { run(lora_job("llama2", {.from = folder_of("lora_llama3") / "adapter"})); },
                      {"adapter_model.safetensors", "shape"}));
}

TEST_F(Tuned, RefusesOtherKindsOfAdapter) {
  const fs::path source = folder_of("lora_llama3") / "adapter";
  fs::copy(source, folder.path());
  const Json::Object changes = {{"use_dora", true},
                                {"kasa_config", Json::Object{{"beta", 1}}},
                                {"peft_type", "IA3"},
                                {"bias", "all"},
                                {"init_lora_weights", "pissa"},
                                {"alpha_pattern", Json::Object{{"q_proj", 3}}},
                                {"modules_to_save", Json::Array{"lm_head"}},
                                {"r", 0},
                                {"r", 8},
                                {"lora_alpha", "8"}};
  for (const auto& [key, value] : changes) {
    Json config = Json::read(source / kAdapterConfigName);
    config.set(key, value);
    folder.write(kAdapterConfigName, config.dump());
    EXPECT_TRUE(refused([&] { open_adapter(folder.path()); }, {kAdapterConfigName, key}));
  }
}

}  // namespace
}  // namespace strata
