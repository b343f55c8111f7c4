// Expert parallelism at its extremes. layouts_test.cpp has the ordinary cases.

#include "models/files/model_writer.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

// The same job on a copy of its model whose routers are zeros. Every token then goes to the first experts.
Job with_forced_router(Site& site, Job job) {
  if (started_rank() == 0) {
    Reporter reporter;
    const ModelInputs inputs(job, site.environment, reporter);
    const std::optional<InitialWeights> stored = inputs.open_weights(reporter);
    const ReadParameter initial = inputs.initial_weights(job, stored);
    fs::create_directory(site.folder / "forced");
    write_model(site.folder / "forced",
                {.config = inputs.model().config,
                 .parameters = inputs.model().base_parameters(),
                 .carried = stored ? stored->carried : Carried()},
                [&](const Parameter& parameter, int64_t first, std::span<float> values) {
                  initial(parameter, first, values);
                  if (mentions(parameter.name, {".mlp.gate."}) || mentions(parameter.name, {".mlp.router."}))
                    std::ranges::fill(values, 0.0F);
                });
  }
  site.environment.world->ranks().barrier();
  job.model.config = {};
  job.model.from = site.folder / "forced";
  return job;
}

// The first rank needs all its rounds, and the others get no token.
void expect_forced_router_to_match(const Job& start, const std::string& what, const std::string& how) {
  on_ranks(4, [&](Site& site) {
    const Job job = with(with_forced_router(site, start), "train.steps: 3, " + what);
    const Outcome outcome = run_at(site, with(job, how));
    if (started_rank() != 0) return;
    expect_close(outcome, run(job));
    const StepMetrics& last = outcome.steps.back();
    ASSERT_FALSE(last.routing.layers.empty());
    for (const Routing::Layer& layer : last.routing.layers) {
      EXPECT_EQ(layer.tokens.front(), last.tokens);
      EXPECT_EQ(layer.tokens.back(), 0);
    }
  });
}

TEST(CoreForcedRouter, DropsNoToken) {
  expect_forced_router_to_match(job_with("deep_moe"), "model.freeze: ['*.mlp.gate']", "parallel.expert: 4");
}

TEST(ForcedRouter, DropsNoTokenWithAdaptersBiasesOrOneExpert) {
  expect_forced_router_to_match(job_with("deep_moe"), "model.lora.rank: 3",
                                "parallel: {expert: 2, tensor: 2}, offload.recompute: full");
  expect_forced_router_to_match(job_with("gpt_oss"), "model.freeze: ['*.mlp.router']",
                                "parallel.expert: 4, offload.recompute: selective");
  Job lone = job_with("deep_moe");
  lone.model.config.set("num_experts_per_tok", 1);
  expect_forced_router_to_match(lone, "model.freeze: ['*.mlp.gate']", "parallel.expert: 4");
}

// One rank streams its experts piece by piece and the others keep theirs, yet all make the same collectives.
TEST(StreamedExperts, GiveTheResidentBitsBesideRanksThatKeepTheirs) {
  const Job job = job_with(
      "deep_moe",
      "model.config: {model_type: qwen3_moe, vocab_size: 300, hidden_size: 64, intermediate_size: 8, "
      "num_hidden_layers: 2, num_attention_heads: 2, num_key_value_heads: 2, num_experts: 128, "
      "num_experts_per_tok: 4, moe_intermediate_size: 64, initializer_range: 0.1}, "
      "parallel: {expert: 2, zero: 1, schedule: layer-major, wave: 2}, offload.recompute: full, "
      "train: {steps: 2, global_batch: 8, micro_batch: 1, precision: bf16}, data.eval: []");
  on_ranks(4, [&](Site& site) {
    const Outcome resident = run_at(site, job);
    Reporter reporter;
    Ranks ranks(site.environment.world, reporter);
    const ModelInputs inputs(job, site.environment, reporter);
    const int64_t scratch =
        PreparedJob(job, Purpose::train, inputs, site.environment, ranks).plan().plan.scratch_bytes;
    constexpr int64_t kLayerBytes =
        int64_t{64} * 3 * 64 * 64 * (2 + 4);  // a rank's experts and their gradients
    Job tight = job;
    if (started_rank() == 1) tight.memory.device = scratch + kLayerBytes * 3 / 4;
    const Outcome streamed = run_at(site, tight);
    if (started_rank() == 0) expect_same_bits(streamed, resident);
  });
}

}  // namespace
}  // namespace strata
