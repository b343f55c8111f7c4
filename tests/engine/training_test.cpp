#include <cmath>
#include <numeric>

#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

TEST(Training, GivesTheSameBitsOnARerunWithAnyRecomputationAndStreamDelays) {
  for (const char* name : {"gpt2", "llama2", "qwen3"}) {
    for (const DType precision : {DType::f32, DType::bf16}) {
      Job job = reference_job(name);
      job.train.precision = precision;
      job.train.micro_batch = 1;
      job.train.steps = 4;
      const Outcome first = run(job);
      uint64_t seed = 0;
      for (const Recompute recompute : {Recompute::none, Recompute::selective, Recompute::full}) {
        job.offload.recompute = recompute;
        expect_same_bits(run(job, open_cpu_device({.threads = 2, .disturbance_seed = ++seed}).get()), first);
      }
    }
  }
}

TEST(Training, IsUnchangedByEvaluationsInBetween) {
  Job job = reference_job("llama3");
  const Outcome plain = run(job);
  job.data.eval = job.data.train;
  job.train.eval_every = 3;
  const Outcome evaluated = run(job, open_cpu_device({.threads = 2, .disturbance_seed = 7}).get());
  expect_same_bits(evaluated, plain);
  EXPECT_EQ(evaluated.evaluations.size(), 5);  // at 0, 3, 6, 9 and 10
}

// The rows have unequal numbers of targets, so a mean of means would differ.
TEST(Training, DoesNotDependOnHowAStepIsCut) {
  for (const char* name : {"gpt2", "llama2"}) {
    Job job = reference_job(name);
    const Outcome whole = run(job);
    for (const int64_t micro_batch : {1, 3}) {
      job.train.micro_batch = micro_batch;
      expect_close(run(job), whole);
    }
  }
}

// One step over all rows: packed, they must give what they give apart.
TEST(Training, KeepsPackedDocumentsApart) {
  for (const char* name : {"gpt2", "mistral"}) {
    Job job = reference_job(name);
    job.train = {.epochs = 1, .global_batch = 40, .precision = DType::f32};
    const Outcome apart = run(job);
    job.data.packing = true;
    const Outcome packed = run(job);
    expect_close(packed, apart);
    EXPECT_EQ(packed.steps.at(0).target_tokens, apart.steps.at(0).target_tokens);
    EXPECT_NE(packed.facts.at("data"), apart.facts.at("data"));
  }
}

// More tokens than the head takes at a time, against micro-batches that each fit in one chunk.
TEST(Training, ChunksTheHeadWithoutChangingTheResult) {
  Job job = reference_job("llama3");
  job.train = {.steps = 2, .global_batch = 160, .micro_batch = 20, .precision = DType::f32};
  const Outcome small = run(job);
  job.train.micro_batch = 160;
  const Outcome large = run(job);
  ASSERT_GT(large.steps.at(0).tokens, 2048);
  expect_close(large, small);
}

TEST(Training, EndsEpochsOnAShortStepAndDropsNoRow) {
  Job job = reference_job("gpt2");
  const auto tokens = [](const Outcome& outcome) {
    return std::accumulate(outcome.steps.begin(), outcome.steps.end(), int64_t{0},
                           [](int64_t sum, const StepMetrics& step) { return sum + step.tokens; });
  };
  const int64_t epoch_tokens = tokens(run(job));
  job.data.shuffle = true;
  job.train = {.epochs = 2, .global_batch = 13, .micro_batch = 2};
  const Outcome outcome = run(job);
  EXPECT_EQ(outcome.steps.size(), 7);
  EXPECT_EQ(outcome.steps.back().epoch, 2);
  EXPECT_EQ(tokens(outcome), 2 * epoch_tokens);
}

class PoisonedModel : public testing::Test {
 protected:
  Job job_with(const std::vector<int>& tokens) { return poisoned_job(folder_, tokens); }

  TemporaryFolder folder_;
};

TEST_F(PoisonedModel, SkipsANonFiniteStepWithoutATrace) {
  Outcome clean = run(job_with({7, 8, 10}));
  Outcome poisoned = run(job_with({9, 7, 9, 8, 10, 9}));
  ASSERT_EQ(poisoned.steps.size(), 6);
  EXPECT_TRUE(mentions(poisoned.notices.back(), {"Step 6 is skipped"}));
  std::erase_if(poisoned.steps, [](const StepMetrics& step) { return step.skipped; });
  for (Outcome* outcome : {&clean, &poisoned}) {
    ASSERT_EQ(std::erase_if(outcome->weights.at("model.embed_tokens.weight"),
                            [](float value) { return std::isnan(value); }),
              1);
  }
  expect_same_bits(poisoned, clean);
}

TEST_F(PoisonedModel, StopsAfterTooManySkipsInARow) {
  Job job = job_with({9, 7, 9, 9, 8});
  job.recovery.max_skipped_steps = 3;
  EXPECT_EQ(run(job).steps.size(), 5);
  job.recovery.max_skipped_steps = 2;
  EXPECT_THROW(run(job), Error);
  EXPECT_THROW(run(job_with({7, 9, 9})), Error) << "it has diverged by its end";
  EXPECT_THROW(run(job_with({9})), Error) << "it has trained nothing";
}

// A step of 1e-5 is far below bf16's spacing at a norm weight near 1, so only master weights can keep it.
TEST(Training, KeepsSmallUpdatesInBf16) {
  const TemporaryFolder folder;
  Job job = reference_job("llama3");
  job.data.train = folder.write("row.jsonl", R"({"input_ids": [4, 5, 6, 7]})");
  job.train = {.steps = 100, .global_batch = 1, .precision = DType::bf16};
  job.optimizer = {.lr = 1e-5, .weight_decay = 0, .schedule = RateSchedule::constant};
  const std::vector<float> before = read_weights(job.model.from).at("model.norm.weight");
  const std::vector<float> after = run(job).weights.at("model.norm.weight");
  double moved = 0;
  for (size_t i = 0; i < before.size(); ++i) moved += std::abs(after[i] - before[i]);
  EXPECT_NEAR(moved / static_cast<double>(before.size()), 1e-3, 1e-4);
}

// Rounding to nearest would leave every one of these weights at 1.
TEST(Training, KeepsSmallUpdatesOnAverageInBf16State) {
  const TemporaryFolder folder;
  for (const DType precision : {DType::bf16, DType::f32}) {
    Job job = {.device = DeviceChoice::cpu, .threads = 1};
    job.model.config = Json::Object{
        {"model_type", "llama"},    {"hidden_size", 2048},    {"intermediate_size", 2}, {"head_dim", 2},
        {"num_attention_heads", 1}, {"num_hidden_layers", 1}, {"vocab_size", 8}};
    job.data = {.train = folder.write("row.jsonl", R"({"input_ids": [4, 5]})"), .sequence_length = 2};
    job.train = {.steps = 200, .global_batch = 1, .precision = precision};
    job.optimizer = {.lr = 1e-5, .weight_decay = 0, .schedule = RateSchedule::constant};
    job.export_.dtype = DType::f32;
    const std::vector<float> exact = run(job).weights.at("model.norm.weight");
    job.optimizer.state = DType::bf16;
    const std::vector<float> rounded = run(job).weights.at("model.norm.weight");
    double along = 0, length = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      along += (rounded[i] - 1) * (exact[i] - 1);
      length += (exact[i] - 1) * (exact[i] - 1);
    }
    EXPECT_NEAR(along / length, 1, 0.15);  // three standard deviations
  }
}

TEST(Training, ExportsInTheDtypeOfTheSource) {
  for (const char* name : {"llama2", "llama3"}) {  // fp16, and sharded bf16
    Job job = reference_job(name);
    job.export_.dtype.reset();
    job.train.steps = 1;
    job.optimizer.lr = 1e-9;  // too little to survive rounding to either
    job.optimizer.weight_decay = 0;
    EXPECT_EQ(run(job).weights.at("model.norm.weight"), read_weights(job.model.from).at("model.norm.weight"));
  }
}

// As `transformers`' schedulers give them, but for the warm-up, which has no step at 0.
TEST(Schedules, FollowTheirFormulas) {
  const auto rates = [](RateSchedule schedule, double min_lr = 0) {
    Job job = reference_job("llama2");
    job.train = {.steps = 110, .global_batch = 1};
    job.optimizer = {.lr = 1e-3, .schedule = schedule, .warmup_steps = 10, .min_lr = min_lr};
    std::vector<double> by_step = {0};
    for (const StepMetrics& step : run(job).steps) by_step.push_back(step.lr);
    for (const int step : {10, 11}) EXPECT_DOUBLE_EQ(by_step.at(step), 1e-3);
    EXPECT_DOUBLE_EQ(by_step.at(1), 1e-4);
    return by_step;
  };
  EXPECT_DOUBLE_EQ(rates(RateSchedule::constant).at(110), 1e-3);
  const std::vector<double> cosine = rates(RateSchedule::cosine), wsd = rates(RateSchedule::wsd);
  EXPECT_DOUBLE_EQ(cosine.at(61), 5e-4);
  EXPECT_NEAR(cosine.at(36), 8.535533906e-4, 1e-12);
  EXPECT_NEAR(cosine.at(110), 2.467198171e-7, 1e-15);
  const std::vector<double> linear = rates(RateSchedule::linear, 2e-4);
  EXPECT_DOUBLE_EQ(linear.at(36), 8e-4);
  EXPECT_DOUBLE_EQ(linear.at(110), 2.08e-4);
  EXPECT_DOUBLE_EQ(wsd.at(100), 1e-3);
  EXPECT_DOUBLE_EQ(wsd.at(101), 1e-3 * 10 / 11);
  EXPECT_NEAR(wsd.at(110), 1e-3 / 11, 1e-15);
}

// Small enough for the quick strategy.
Job deep_job() {
  Job job = {.device = DeviceChoice::cpu, .threads = 1};
  job.model.config = Json::Object{
      {"model_type", "gpt2"}, {"n_embd", 64}, {"n_head", 2}, {"n_layer", 30}, {"vocab_size", 128}};
  job.data = {.train = "tests/references/rows.jsonl", .sequence_length = 512};
  job.train = {.steps = 1, .global_batch = 4, .precision = DType::f32};
  return job;
}

Job resident_deep_job() {
  Job job = deep_job();
  job.offload = {Tier::device, Tier::device, Tier::device, Tier::device};
  return job;
}

TEST(Planning, ShrinksTheMicroBatchAndThenRecomputesToFitABudget) {
  Job job = resident_deep_job();
  const std::pair<int64_t, Recompute> expected[] = {{4, Recompute::none},
                                                    {2, Recompute::none},
                                                    {1, Recompute::none},
                                                    {1, Recompute::selective},
                                                    {1, Recompute::full}};
  for (const auto& choice : expected) {
    LoneJob lone{job};
    EXPECT_EQ(std::pair(lone.prepared.plan().micro_batch, lone.prepared.plan().plan.recompute[1]), choice);
    job.memory.device = arena_bytes(lone.prepared.plan().programs)[0] - 1;
  }
  EXPECT_TRUE(
      refused([&] { run(job); }, {"does not fit", std::to_string(job.memory.device.value()), "memory.device",
                                  "needed", "offload.optimizer=auto", "memory.device="}));
}

TEST(Planning, RecomputesRatherThanGiveUpTheWave) {
  Job job = deep_job();
  job.parallel.schedule = Order::layer_major;
  job.train.micro_batch = 1;
  job.offload.recompute = Recompute::full;
  job.memory.device = 2 * arena_bytes(LoneJob{job}.prepared.plan().programs)[0];
  job.offload.recompute.reset();
  LoneJob lone{job};
  EXPECT_EQ(lone.prepared.job().parallel.wave, 4);
  EXPECT_EQ(lone.prepared.plan().plan.recompute[1], Recompute::full);
}

TEST(Planning, NamesASettingThatFits) {
  Job job = resident_deep_job();
  job.train.micro_batch = 4;
  job.offload.recompute = Recompute::none;
  job.memory.host = int64_t{256} << 20;
  EXPECT_TRUE(refused([&] { run(job); }, {"memory.host", "offload.recompute=auto"}));
}

TEST(Planning, RefusesWhatNoMachineHolds) {
  Job job = deep_job();
  job.model.config.set("n_embd", 131072);
  job.model.config.set("n_head", 1024);
  EXPECT_TRUE(refused([&] { run(job); }, {"does not fit", "TiB", "available"}));
  job = deep_job();
  job.data.sequence_length = 1025;
  EXPECT_TRUE(refused([&] { run(job); }, {"data.sequence_length is 1025", "1024 positions"}));
}

// A text file is one document, and may be larger than memory.
TEST(Preview, ReadsOnlyTheStartOfADocument) {
  Reporter reporter;
  const TemporaryFolder folder;
  Job job = deep_job();
  job.model.tokenizer = "bytes";
  job.model.config.set("vocab_size", 257);
  job.data.train = folder.write("long.txt", std::string(1000, 'a'));
  const DataPreview::Row row =
      preview_data(job, 1, {.cache_folder = folder.path()}, reporter).sources.at(0).rows.at(0);
  EXPECT_EQ(row.document.input_ids.size(), 256);
  EXPECT_EQ(row.pieces.size(), 256);
  EXPECT_EQ(row.tokens, 1001);
}

TEST(Prediction, PicksTheTokensThatTransformersPicks) {
  for (const std::string name : {"gpt2", "llama_yarn", "qwen2"}) {
    Reporter reporter;
    const TemporaryFolder folder;
    const Job job = reference_job(name);
    const Environment environment = {.cache_folder = folder.path()};
    LoneJob lone{job, Purpose::predict, environment};
    const std::unique_ptr<Engine> engine = lone.prepared.start(lone.inputs.open_weights(reporter));

    Sequence sequence = {
        .tokens = preview_data(job, 1, environment, reporter).sources.at(0).rows.at(0).document.input_ids};
    sequence.tokens.resize(5);
    const Json expected = Json::read("tests/references/" + name + "/expected.json");
    ASSERT_FALSE(expected.find("greedy")->array()->empty());
    for (const Json& id : *expected.find("greedy")->array()) {
      sequence.targets.assign(sequence.tokens.size(), kNoTarget);
      sequence.lengths = {static_cast<int32_t>(sequence.tokens.size())};
      const std::span<const float> logits = engine->next_logits(sequence);
      sequence.tokens.push_back(
          static_cast<int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin()));
      ASSERT_EQ(sequence.tokens.back(), *id.integer()) << name;
    }
  }
}

TEST(Balancing, MovesTheBiasFromRandomWeightsAndKeepsItInFineTuning) {
  constexpr const char* kBias = "model.layers.1.mlp.gate.e_score_correction_bias";
  const Job tuning = with(reference_job("deepseek_v3"), "train: {steps: 1, router_bias_rate: auto}");
  EXPECT_EQ(run(tuning).weights.at(kBias), read_weights(tuning.model.from).at(kBias));

  Job fresh = tuning;
  fresh.model = {.config = Json::read(fs::path(tuning.model.from) / "config.json")};
  const Outcome outcome = run(fresh);
  const std::vector<int64_t>& tokens = outcome.steps.at(0).routing.layers.at(0).tokens;
  const int64_t all = std::reduce(tokens.begin(), tokens.end());
  for (size_t expert = 0; expert < tokens.size(); ++expert) {
    const int64_t lack = all - tokens[expert] * std::ssize(tokens);
    EXPECT_EQ(outcome.weights.at(kBias).at(expert), lack > 0 ? 1e-3F : lack < 0 ? -1e-3F : 0);
  }
}

TEST(Balancing, IsRefusedWhereItWouldDoNothing) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"llama3", "train.router_loss: 0.1", "train.router_loss"},
      {"qwen3_moe", "train.router_bias_rate: 0.1", "train.router_bias_rate"},
      {"deepseek_v3", "train.router_bias_rate: 0.1, model.lora: true", "train.router_bias_rate"}};
  for (const auto& [model, keys, key] : cases) {
    try {
      run(with(reference_job(model), keys));
      ADD_FAILURE() << model << " trains with " << keys;
    } catch (const InputError& error) {
      EXPECT_TRUE(mentions(error.what(), {key, "0.1"}));
    }
  }
}

}  // namespace
}  // namespace strata
