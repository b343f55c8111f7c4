// Every kind of layout against one process, which the parity test holds to transformers.

#include <map>

#include "core/hash.h"
#include "core/random.h"
#include "engine/setup/prepared_job.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

struct Case {
  std::string name;
  int ranks;
  std::string model;
  std::string layout;     // members of `parallel`
  std::string how = "";   // other keys of this run alone
  std::string what = "";  // keys that the one process has too
};

void PrintTo(const Case& layout, std::ostream* out) {
  *out << layout.model << " on " << layout.ranks << " ranks: " << layout.layout;
}

const std::string kOne = "train.micro_batch: 1";
const std::string kShortLastStep = "train: {steps: auto, epochs: 3}, train.global_batch: 13";

const std::string kLora = "model.lora: {rank: 3, alpha: 12}, optimizer.lr: 3e-3";
const std::string kNf4 = kLora + ", model.quantize: nf4";
// With a tensor degree of 3, the second rank has none of these rows.
const std::string kTokens =
    "model.lora: {rank: 3, alpha: 12, train_tokens: [4, 5, 12, 60, 66]}, optimizer.lr: 3e-3";
// A few tokens of each row have targets. So the head skips most.
const std::string kPrompts =
    "data: {train: tests/references/long_prompts.jsonl, eval: tests/references/long_prompts.jsonl}";
const std::string kFrozenStart = "model.freeze: ['*.wte', '*.wpe', '*.h.[0-2]', '*.4.mlp', '*.ln_1']";
const std::string kFrozenParts = "model.freeze: ['*.k_proj', '*.up_proj', '*.q_proj.bias', lm_head, '*.3']";

// Names that start with Core also run on emulated CUDA and under ThreadSanitizer.
const Case kCases[] = {
    // Data parallelism and ZeRO.
    {"CoreData", 2, "gpt2", ""},
    {"DataWithUnequalParts", 5, "deep_llama", "", kOne},
    {"DataWithAShortLastStep", 4, "qwen3", "zero: 3", "", kShortLastStep},
    {"DataWithPacking", 3, "mistral", "zero: 1", "", "data: {packing: true, shuffle: true}"},
    {"Zero1", 4, "deep_gpt2", "zero: 1", kOne},
    {"Zero2", 3, "deep_llama", "zero: 2, schedule: 1f1b", kOne},
    {"Zero2InWaves", 2, "deep_qwen3", "zero: 2, wave: 4", kOne},
    {"CoreZero3", 3, "gpt2", "zero: 3, wave: 2", kOne},
    {"Zero3Recomputed", 2, "deep_qwen3", "zero: 3, schedule: 1f1b",
     "train.micro_batch: 2, offload.recompute: full"},
    {"Zero3OnEight", 8, "deep_llama", "zero: 3"},
    {"HierarchicalZero1", 4, "llama3", "zero: 1, shard_group: 2"},
    {"HierarchicalZero3", 6, "deep_gpt2", "zero: 3, shard_group: 3, wave: 1", kOne},
    {"LayerMajorAlone", 1, "deep_gpt2", "schedule: layer-major, wave: 5", kOne},
    // Tensor parallelism.
    {"CoreTensor", 2, "qwen3", "tensor: 2, sequence: false"},
    {"CoreTensorSequence", 3, "gpt2", "tensor: 3", "train.micro_batch: 5"},
    // On GPUs, enough tokens that the MLP is cut around its collectives.
    {"CoreTensorLongBatches", 3, "gpt2", "tensor: 3", "train.micro_batch: 120",
     "train: {global_batch: 120, steps: 2}"},
    {"TensorWithBiases", 3, "deep_llama", "tensor: 3, sequence: false", "offload.recompute: full"},
    {"TensorSequenceRecomputed", 4, "deep_gpt2", "tensor: 4", "offload.recompute: selective"},
    {"TensorOnEight", 8, "deep_qwen3", "tensor: 8", "offload.recompute: full"},
    // Pipelines.
    {"CorePipeline", 2, "gpt2", "pipeline: 2, schedule: 1f1b"},
    {"PipelineUntied", 4, "deep_llama", "pipeline: 4, schedule: 1f1b"},
    {"PipelineOfSingleUnits", 8, "deep_qwen3", "pipeline: 8", "train.micro_batch: 4"},
    {"Interleaved", 2, "deep_gpt2", "pipeline: 2, virtual_stages: 3"},
    {"InterleavedWithARemainder", 3, "deep_llama", "pipeline: 3, schedule: interleaved", "", kShortLastStep},
    {"ZeroBubble", 4, "deep_qwen3", "pipeline: 4, schedule: zero-bubble", "offload.recompute: selective"},
    {"LayerMajorPipeline", 3, "deep_gpt2", "pipeline: 3, schedule: layer-major, wave: 5"},
    // Round-robin.
    {"CoreRoundRobin", 3, "gpt2", "schedule: round-robin, wave: 5"},
    {"RoundRobinUntied", 4, "deep_llama", "schedule: round-robin", "", kShortLastStep},
    {"RoundRobinRecomputed", 5, "deep_qwen3", "schedule: round-robin, wave: 4",
     "offload.recompute: selective", "data: {packing: true, shuffle: true}"},
    {"RoundRobinOnMoreRanksThanUnits", 8, "llama2", "schedule: round-robin, wave: 2"},
    {"RoundRobinAlone", 1, "deep_gpt2", "schedule: round-robin, wave: 5", kOne},
    // Pairs.
    {"DataTensor", 4, "deep_llama", "tensor: 2"},
    {"Zero3Tensor", 6, "deep_gpt2", "tensor: 2, zero: 3, sequence: false, wave: 2", kOne},
    {"DataPipeline", 4, "deep_qwen3", "pipeline: 2"},
    {"Zero1Interleaved", 4, "deep_gpt2", "pipeline: 2, zero: 1, schedule: interleaved"},
    {"CoreZero2ZeroBubble", 4, "qwen3", "pipeline: 2, zero: 2, schedule: zero-bubble"},
    {"Zero3Pipeline", 6, "deep_gpt2", "pipeline: 3, zero: 3, schedule: 1f1b"},
    {"Zero3ZeroBubble", 4, "deep_llama", "pipeline: 2, zero: 3, schedule: zero-bubble",
     "offload.recompute: full"},
    {"TensorPipeline", 6, "deep_gpt2", "tensor: 3, pipeline: 2"},
    {"TensorZeroBubble", 4, "deep_qwen3", "tensor: 2, pipeline: 2, sequence: false, schedule: zero-bubble"},
    // All three.
    {"AllThree", 8, "deep_llama", "data: 2, tensor: 2, pipeline: 2, schedule: 1f1b"},
    {"AllThreeZero1", 8, "deep_gpt2", "tensor: 2, pipeline: 2, zero: 1, schedule: interleaved"},
    {"AllThreeZero3", 8, "deep_qwen3", "tensor: 2, pipeline: 2, zero: 3", "", kShortLastStep},
    // Adapters and frozen tensors.
    {"CoreLoraZero3", 2, "qwen3", "zero: 3", kOne, kLora},
    {"LoraZero1Pipeline", 4, "deep_qwen3", "zero: 1, pipeline: 2", "", kLora},
    {"LoraTensor", 3, "deep_llama", "tensor: 3", "offload.recompute: full", kLora},
    {"LoraAllThree", 8, "deep_gpt2", "tensor: 2, pipeline: 2, zero: 2, sequence: false",
     "offload.recompute: selective", kLora},
    {"LoraRoundRobin", 3, "deep_qwen3", "schedule: round-robin, wave: 4", "", kLora},
    {"CoreTokensTiedPipeline", 4, "deep_qwen3", "pipeline: 2, zero: 3, schedule: 1f1b", "", kTokens},
    {"TokensTensor", 3, "deep_llama", "tensor: 3", "", kTokens},
    {"TokensTiedUnevenStages", 3, "deep_gpt2",
     "schedule: 1f1b, stages: [{ranks: [0, 1], tensor: 2}, {ranks: [2]}]", "", kTokens},
    {"TokensTiedRoundRobin", 3, "deep_qwen3", "schedule: round-robin, wave: 4", "", kTokens},
    {"FrozenRoundRobin", 4, "deep_gpt2", "schedule: round-robin, wave: 5", "", kFrozenStart},
    {"FrozenFirstStages", 4, "deep_gpt2", "pipeline: 4, schedule: zero-bubble", "", kFrozenStart},
    {"FrozenInterleaved", 4, "deep_gpt2", "pipeline: 2, zero: 3, schedule: interleaved", "", kFrozenStart},
    {"FrozenPartsOfProducts", 4, "deep_llama", "tensor: 2, zero: 2", "", kFrozenParts},
    {"ZLossAndNoDecayTensorZero3", 4, "qwen3", "tensor: 2, zero: 3", "",
     "train.z_loss: 0.05, optimizer.no_decay: ['*.embed_tokens', '*.k_proj', '*.up_proj']"},
    // Quantized weights. No rank's columns are whole blocks.
    {"CoreNf4TensorZero3", 4, "qwen3", "tensor: 2, zero: 3", "", kNf4},
    {"StoredFp8TensorZero3", 4, "quantized/fp8_deepseek_v3", "tensor: 2, zero: 3", "", kLora},
    {"StoredMxfp4Experts", 2, "quantized/mxfp4_gpt_oss", "expert: 2", "", kLora},
    {"Nf4RoundRobin", 3, "gpt2", "schedule: round-robin, wave: 4", "", kNf4},
    {"Nf4UnevenStages", 5, "deep_moe",
     "expert: 1, zero: 3, stages: [{layers: 1, ranks: [0, 1, 2], tensor: 3}, {layers: 3, ranks: [3, 4], "
     "state_shares: [1, 2]}]",
     "", kNf4},
    {"Nf4UnequalExperts", 2, "deep_moe", "expert: 2, stages: [{ranks: [0, 1], batch_shares: [3, 1]}]",
     "train.micro_batch: 4", kNf4},
    // Few targets.
    {"CorePromptsTensorPipeline", 4, "qwen3", "tensor: 2, pipeline: 2", "train.micro_batch: 6", kPrompts},
    {"PromptsTensorTokens", 3, "deep_llama", "tensor: 3, sequence: false", "train.micro_batch: 6",
     kPrompts + ", " + kTokens},
    {"PromptsRoundRobin", 3, "gpt2", "schedule: round-robin, wave: 2", "train.micro_batch: 3", kPrompts},
    // Mixtures, with the balancing loss on. No degree divides their 11 experts.
    {"ExpertsOverTwo", 2, "deep_moe", "expert: 2", "train.micro_batch: 3"},
    {"ExpertsOverFour", 4, "deep_moe", "expert: 4", kOne},
    {"ExpertsOverEight", 8, "deep_moe", "expert: 8"},
    {"ExpertsWithCopies", 6, "deep_moe", "expert: 3", "offload.recompute: selective"},
    {"ExpertsZero1", 6, "deep_moe", "expert: 2, zero: 1", kOne},
    {"ExpertsZero2", 4, "deep_moe", "expert: 2, zero: 2, schedule: 1f1b", kOne},
    {"CoreExpertsZero3", 4, "deep_moe", "expert: 2, zero: 3, wave: 2",
     "train.micro_batch: 2, offload.recompute: full"},
    {"ExpertsFillTheShardGroup", 3, "deep_moe", "expert: 3, zero: 3"},
    {"ExpertsBeyondTheShardGroup", 8, "deep_moe", "expert: 4, zero: 3, shard_group: 2"},
    {"ExpertsWithinTheShardGroup", 8, "deep_moe", "expert: 2, zero: 2, shard_group: 4"},
    {"ExpertsTensor", 4, "deep_moe", "expert: 2, tensor: 2", "offload.recompute: selective"},
    {"ExpertsTensorWithoutSequence", 6, "deep_moe", "expert: 2, tensor: 3, sequence: false"},
    {"ExpertsTensorZero3", 8, "deep_moe", "expert: 2, tensor: 2, zero: 3"},
    {"ExpertsPipeline", 4, "deep_moe", "expert: 2, pipeline: 2, schedule: 1f1b",
     kOne + ", offload.recompute: full"},
    {"ExpertsZeroBubble", 6, "deep_moe", "expert: 2, pipeline: 3, schedule: zero-bubble", kOne},
    {"ExpertsInterleaved", 8, "deep_moe", "expert: 4, pipeline: 2, schedule: interleaved, zero: 1", kOne},
    {"ExpertsOnAllAxes", 8, "deep_moe", "expert: 2, tensor: 2, pipeline: 2, zero: 3", kOne},
    {"ExpertsShortLastStep", 4, "deep_moe", "expert: 4", "train.micro_batch: 2", kShortLastStep},
    {"ExpertsOfRanksWithoutData", 4, "deep_moe", "expert: 4", "", "train.global_batch: 2"},
    {"CoreExpertsLora", 4, "deep_moe", "expert: 2, tensor: 2", "", kLora},
    {"ExpertsLoraZero3", 4, "deep_moe", "expert: 2, zero: 3", "offload.recompute: full", kLora},
    {"ExpertsAfterFrozenLayers", 4, "deep_moe", "expert: 2, pipeline: 2", "",
     "model.freeze: ['*.embed_tokens', '*.layers.0', '*.2.mlp.experts', '*.3.mlp.gate']"},
    {"CoreExpertsUnequalRanks", 2, "deep_moe", "expert: 2, stages: [{ranks: [0, 1], batch_shares: [3, 1]}]",
     "train.micro_batch: 4"},
    {"ExpertsUnequalShards", 6, "deep_moe",
     "expert: 3, stages: [{ranks: [5, 4, 3, 2, 1, 0], batch_shares: [1, 4, 0, 1, 4, 0], state_shares: [1, 2, "
     "0, 3, 0, 0]}]"},
    {"ExpertsUnequalStages", 8, "deep_moe",
     "expert: 2, zero: 1, schedule: 1f1b, stages: [{layers: 1, ranks: [0, 1]}, {layers: 3, ranks: [2, 3, 4, "
     "5, 6, 7], tensor: 3}]",
     "train.micro_batch: 3"},
    {"ExpertsInStagesOfTwoWidths", 6, "deep_moe",
     "expert: 2, virtual_stages: 2, stages: [{ranks: [0, 1]}, {ranks: [2, 3, 4, 5]}]", kOne},
    {"MixtureZero3", 3, "deep_moe", "zero: 3", kOne},
    {"MixtureTensor", 6, "deep_moe", "tensor: 6"},
    {"MixtureRoundRobin", 3, "deep_moe", "schedule: round-robin, wave: 2", kOne},
    // Uneven ones.
    {"UnevenBatch", 2, "llama2", "stages: [{ranks: [0, 1], batch_shares: [3, 1]}]", "",
     "train.global_batch: 8"},
    {"UnevenState", 3, "deep_gpt2",
     "stages: [{ranks: [2, 0, 1], batch_shares: [0.5, 0.25, 0], state_shares: [0, 1, 4]}]", kOne},
    {"UnevenZero1", 4, "deep_qwen3",
     "zero: 1, shard_group: 2, stages: [{ranks: [0, 1, 2, 3], state_shares: [0, 1, 0, 1]}]"},
    {"CoreUnevenStages", 4, "qwen3",
     "stages: [{layers: 1, ranks: [0, 1], batch_shares: [3, 1], state_shares: [1, 2]}, {layers: 1, ranks: "
     "[2, 3], tensor: 2}]"},
    {"UnevenDegrees", 8, "deep_gpt2",
     "zero: 2, schedule: 1f1b, stages: [{layers: 4, ranks: [4, 5, 6, 7], tensor: 2}, {layers: 2, ranks: "
     "[0]}, {layers: 0, ranks: [1, 2, 3], tensor: 3}]"},
    {"UnevenWithoutSequence", 7, "deep_llama",
     "sequence: false, schedule: zero-bubble, stages: [{layers: 1, ranks: [0, 1, 2], tensor: 3}, {layers: 5, "
     "ranks: [3, 4, 5, 6], tensor: 2, batch_shares: [1, 2]}]"},
    {"UnevenInterleaved", 5, "deep_qwen3",
     "zero: 1, virtual_stages: 2, stages: [{ranks: [0, 1]}, {ranks: [2, 3, 4], state_shares: [5, 0, 1]}]"},
};

const Outcome& one_process(const Case& layout) {
  static std::map<std::string, Outcome> known;
  const auto [entry, is_new] = known.try_emplace(layout.model + layout.what);
  if (is_new) entry->second = run(job_with(layout.model, layout.what));
  return entry->second;
}

// The name picks the tiers.
Job with_some_offloading(Job job, const std::string& name) {
  const auto pick = [&](int number, int count) { return random_bits(random_key(0, name), number) % count; };
  constexpr Tier kTiers[] = {Tier::host, Tier::nvme, Tier::nvme, Tier::device};
  job.offload.parameters = job.parallel.schedule == Order::round_robin ? Tier::host : kTiers[pick(0, 4)];
  job.offload.gradients = kTiers[pick(1, 4)];
  job.offload.optimizer = kTiers[pick(2, 3)];
  job.offload.activations = kTiers[pick(3, 4)];
  job.offload.host_updates = static_cast<double>(pick(4, 3)) / 2;
  return job;
}

class EveryLayout : public testing::TestWithParam<Case> {};

TEST_P(EveryLayout, MatchesOneProcessAndKeepsItsBitsWhenOffloaded) {
  const Case& layout = GetParam();
  ASSERT_LE(layout.ranks, started_ranks());
  std::string keys = "parallel: {" + layout.layout + "}";
  for (const std::string& more : {layout.how, layout.what}) keys += more.empty() ? "" : ", " + more;
  on_ranks(layout.ranks, [&](Site& site) {
    const Outcome outcome = run_at(site, job_with(layout.model, keys));
    const Outcome offloaded = run_at(site, with_some_offloading(job_with(layout.model, keys), layout.name));
    if (started_rank() != 0) return;
    expect_same_bits(offloaded, outcome);
    const Outcome& expected = one_process(layout);
    expect_close(outcome, expected);
    EXPECT_GT(expected.steps.front().grad_norm, job_with(layout.model, keys).optimizer.clip_norm)
        << "so that clipping is tested";
    for (const auto& [step, evaluation] : expected.evaluations)
      EXPECT_NEAR(outcome.evaluations.at(step).loss, evaluation.loss, 1e-5 * evaluation.loss);
    for (size_t step = 0; step < expected.steps.size(); ++step) {
      const Routing &got = outcome.steps.at(step).routing, &wanted = expected.steps[step].routing;
      EXPECT_NEAR(got.loss, wanted.loss, 1e-5 * wanted.loss);
      EXPECT_TRUE(std::ranges::equal(got.layers, wanted.layers, {}, &Routing::Layer::tokens,
                                     &Routing::Layer::tokens));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Layouts, EveryLayout, testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

// Each newer family under each axis, and some pairs for those with values that skip layers or state in time.
std::vector<Case> family_cases() {
  const std::string clip = "optimizer.clip_norm: 0.3", clipped = ", " + clip;
  std::vector<Case> cases = {
      {"CoreSkipsTensorPipeline", 4, "gemma4", "tensor: 2, pipeline: 2", "offload.recompute: selective"},
      {"SkipsWithoutSequence", 2, "gemma4", "tensor: 2, sequence: false", "offload.recompute: full"},
      {"SkipsOverUnevenStages", 4, "gemma4",
       "schedule: zero-bubble, stages: [{layers: 1, ranks: [0, 1], tensor: 2}, {layers: 2, ranks: [2]}, "
       "{layers: 2, ranks: [3]}]"},
      {"SkipsInterleaved", 2, "gemma4", "pipeline: 2, virtual_stages: 3"},
      {"SkipsRoundRobin", 3, "gemma4", "schedule: round-robin, wave: 4"},
      {"SkipsFromFrozenLayers", 3, "gemma4", "pipeline: 3", "",
       "model.freeze: ['*.embed_tokens*', '*.per_layer_*', '*.layers.[01]']" + clipped},
      {"SkipsLoraTensor", 4, "gemma4", "tensor: 2, pipeline: 2", "", kLora},
      {"CoreDeltaTensorZero3", 4, "qwen3_5", "tensor: 2, zero: 3", "offload.recompute: selective",
       "train.steps: 3"},
      {"DeltaLoraTensor", 2, "qwen3_5", "tensor: 2, sequence: false", "offload.recompute: full",
       kLora + clipped},
      {"DeltaPackedRoundRobin", 3, "qwen3_5", "schedule: round-robin, wave: 4", "",
       "data: {packing: true, shuffle: true}" + clipped},
      {"LatentLoraTensor", 2, "deepseek_v3", "tensor: 2, sequence: false", "offload.recompute: selective",
       kLora + clipped},
      {"LatentPlainQueriesLoraTensor", 2, "glm4_moe_lite", "tensor: 2", "offload.recompute: full",
       kLora + clipped},
      {"InterleavedDeltaLoraTensor", 2, "qwen3_next", "tensor: 2", "", kLora + clipped},
      {"SpanningNormsWithoutSequence", 2, "olmo2", "tensor: 2, sequence: false",
       "offload.recompute: selective"},
      {"ResidualScaleWithoutSequence", 2, "granite", "tensor: 2, sequence: false",
       "offload.recompute: full"}};
  for (const std::string& family : kNewerFamilies) {
    if (std::ranges::count(kMixtureFamilies, family) > 0) continue;
    cases.push_back({"Tensor_" + family, 2, family, "tensor: 2", "", clip});
    cases.push_back({"Pipeline_" + family, 3, family, "pipeline: 3", "offload.recompute: selective", clip});
    cases.push_back({"Zero3_" + family, 2, family, "zero: 3", "offload.recompute: full", clip});
  }
  for (const std::string& family : kMixtureFamilies) {
    cases.push_back(
        {"ExpertsTensor_" + family, 4, family, "expert: 2, tensor: 2", "offload.recompute: selective", clip});
    cases.push_back({"ExpertsPipeline_" + family, 4, family, "expert: 2, pipeline: 2, zero: 3",
                     "offload.recompute: full", clip});
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Families, EveryLayout, testing::ValuesIn(family_cases()),
                         [](const auto& info) { return info.param.name; });

const std::string kMixed =
    "train.precision: bf16, parallel: {tensor: 2, zero: 3, wave: 2}, train.micro_batch: 2";

TEST(CoreBits, DependNeitherOnTimingNorOnRecomputation) {
  std::vector<Outcome> outcomes;
  for (const std::string recompute : {"none", "full"}) {
    on_ranks(4, [&](Site& site) {
      outcomes.push_back(
          run_at(site, job_with("qwen3", fmt::format("{}, offload.recompute: {}", kMixed, recompute))));
    });
  }
  if (started_rank() == 0) expect_same_bits(outcomes[1], outcomes[0]);
}

TEST(RoundRobinBits, DependNeitherOnTiersNorOnRecomputationNorOnTheRanks) {
  const std::pair<int, const char*> settings[] = {
      {2, "recompute: none"},
      {3, "recompute: selective, gradients: host, optimizer: host, activations: host, host_updates: 0.5"},
      {4, "recompute: full, gradients: nvme, optimizer: nvme, activations: nvme"}};
  for (const char* state : {"fp32", "bf16"}) {
    std::vector<Outcome> outcomes;
    for (const auto& [ranks, offload] : settings) {
      const std::string keys = fmt::format(
          "optimizer.state: {}, train: {{precision: bf16, steps: 3, micro_batch: 2}}, parallel: {{schedule: "
          "round-robin, wave: 2}}, offload: "
          "{{{}}}",
          state, offload);
      SCOPED_TRACE(keys);
      Job job = job_with("deep_qwen3", keys);
      job.data.eval.clear();
      on_ranks(ranks, [&](Site& site) { outcomes.push_back(run_at(site, job)); });
      if (started_rank() == 0) expect_same_bits(outcomes.back(), outcomes.front());
    }
  }
}

TEST(Bf16, TracksOneProcessInFp32) {
  on_ranks(8, [&](Site& site) {
    const Outcome outcome = run_at(site, job_with("deep_qwen3", kMixed + ", parallel.pipeline: 2"));
    if (started_rank() != 0) return;
    expect_bf16_close(outcome, one_process({.model = "deep_qwen3"}), job_with("deep_qwen3"));
  });
}

// Tensor-parallel ranks round partial sums to bf16, which moves some operands to FP8's next value.
TEST(CoreFp8, TracksOneProcess) {
  const Job job = with(fp8_job(), "threads: 1, train: {steps: 2, micro_batch: 1}");
  for (const std::string keys :
       {"parallel: {tensor: 2, pipeline: 2, schedule: zero-bubble}, offload.recompute: full",
        "parallel: {tensor: 2, sequence: false, zero: 3}, model.lora.rank: 4",
        "parallel.schedule: round-robin"}) {
    SCOPED_TRACE(keys);
    on_ranks(4, [&](Site& site) {
      const Outcome outcome = run_at(site, with(job, keys));
      if (started_rank() != 0) return;
      // Only the adapters' products stay in bf16.
      EXPECT_GE(std::stoi(outcome.facts.at("fp8")), with(job, keys).model.lora ? 75 : 100);
      Job alone = job;
      alone.model = with(job, keys).model;
      expect_fp8_close(outcome, run(alone), alone);
    });
  }
}

// The export needs them if the base's files are overwritten during the run.
TEST(FrozenWeights, CanBeCollectedFromTheRanks) {
  for (const std::string layout :
       {"pipeline: 2, tensor: 2", "pipeline: 2, zero: 3", "schedule: round-robin"}) {
    on_ranks(4, [&](Site& site) {
      Reporter reporter;
      const Job job = job_with("deep_qwen3", fmt::format("parallel: {{{}}}, {}", layout, kLora));
      Ranks ranks(site.environment.world, reporter);
      ModelInputs inputs(job, site.environment, reporter);
      inputs.train_tokens({4, 60});
      const PreparedJob prepared(job, Purpose::train, inputs, site.environment, ranks);
      collect_weights(*prepared.start({}), ranks.group(), [&](const ReadParameter& read) {
        if (ranks.rank() % 3 != 0) return;
        for (const Parameter& parameter : inputs.model().base_parameters()) {
          std::vector<float> held(parameter.elements()), expected(held.size());
          read(parameter, 0, held);
          inputs.initial_weights(job, {})(parameter, 0, expected);
          EXPECT_EQ(held, expected) << layout << ": " << parameter.name;
        }
      });
    });
  }
}

TEST(ReplicatedWeights, StayEqualToTheBit) {
  for (const std::string sequence : {"true", "false"}) {
    on_ranks(4, [&](Site& site) {
      Reporter reporter;
      Ranks ranks(site.environment.world, reporter);
      const Job job = job_with("deep_qwen3", fmt::format("{}, parallel.sequence: {}", kMixed, sequence));
      const ModelInputs inputs(job, site.environment, reporter);
      const PreparedJob prepared(job, Purpose::train, inputs, site.environment, ranks);
      Datasets datasets(job, inputs, site.environment, reporter);
      Samples samples(job, Samples::Part::train, datasets, reporter);
      const auto engine = prepared.start({});
      for (int step = 0; step < 4; ++step) engine->step(read_samples(samples, {12 * step, 12}), 1e-2);
      engine->finish_updates();

      std::vector<float> norms;
      for (const Parameter& parameter : inputs.model().parameters()) {
        if (parameter.name.find("norm") == std::string::npos) continue;
        engine->read({parameter.name, {0, parameter.elements()}, /*any_copy=*/true},
                     [&](int64_t /*first*/, std::span<const float> values) {
                       norms.insert(norms.end(), values.begin(), values.end());
                     });
      }
      EXPECT_EQ(norms.size(), 6 * (2 * 20 + 2 * 4) + 20);
      EXPECT_EQ(std::count(norms.begin(), norms.end(), 1.0F), 0);
      EXPECT_NO_THROW(ranks.expect_same(
          "norms", digest({reinterpret_cast<const char*>(norms.data()), 4 * norms.size()}), ""));
    });
  }
}

TEST(BadStep, IsSkippedOnEveryRank) {
  on_ranks(4, [&](Site& site) {
    const Job job = job_with("deep_gpt2",
                             "parallel: {pipeline: 2, zero: 2}, optimizer: {lr: 1e30, clip_norm: 0}, "
                             "recovery.max_skipped_steps: 3");
    try {
      run_at(site, job);
      ADD_FAILURE() << "It finished.";
    } catch (const Shared<Error>& error) {
      EXPECT_TRUE(mentions(error.what(), {"stops at step 4", "3 steps in a row"}));
    }
  });
}

}  // namespace
}  // namespace strata
