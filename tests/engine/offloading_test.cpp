#include <atomic>
#include <cerrno>
#include <cmath>
#include <numeric>
#include <thread>

#include "core/cpu/cpu_device.h"
#include "core/io/system_calls.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

using enum Tier;

// Six layers, so that copies come and go. The embedding is five chunks long. Each step has four
// micro-batches, and is clipped.
Job deep_job(bool tied, DType precision) {
  Job job = reference_job("");
  job.model = {.config = Json::Object{{"model_type", "llama"},
                                      {"hidden_size", 16},
                                      {"intermediate_size", 21},
                                      {"num_attention_heads", 2},
                                      {"num_hidden_layers", 6},
                                      {"vocab_size", 300},
                                      {"mlp_bias", true},
                                      {"initializer_range", 0.2},
                                      {"tie_word_embeddings", tied}}};
  job.train = {.steps = 3, .global_batch = 4, .micro_batch = 1, .precision = precision};
  return job;
}

Outcome run_disturbed(const Job& job, uint64_t seed) {
  return run_in(
      {.device = open_cpu_device({.threads = 2, .disturbance_seed = seed}).get(), .disturbance_seed = seed},
      job);
}

Job all_on(Tier tier, Job job) {
  job.offload.parameters = job.offload.gradients = job.offload.optimizer = job.offload.activations = tier;
  return job;
}

// The other settings rotate at periods that share no factor with the tiers' or, but for the model, each
// other's.
TEST(Offloading, GivesTheResidentBitsInEveryPlacement) {
  std::vector<std::pair<Job, Outcome>> residents;
  for (int kind = 0; kind < 4; ++kind) {
    const Job job = deep_job(kind % 2 == 0, kind < 2 ? DType::bf16 : DType::f32);
    residents.emplace_back(job, run(job));
    EXPECT_GT(residents.back().second.steps.at(1).grad_norm, 1) << "so that clipping is tested";
  }
  for (int number = 1; number < 81; ++number) {
    auto [job, expected] = residents[number % 4];
    const auto tier = [&](int period) { return static_cast<Tier>(number / period % 3); };
    job.offload = {tier(1), tier(3), tier(9), tier(27), static_cast<Recompute>(number % 5 % 3)};
    job.offload.io = static_cast<IoEngine>(number % 7 % 3);
    job.offload.host_updates = number % 11 % 3 / 2.0;
    if (number % 13 < 4) job.parallel.wave = 1 + number % 13;
    SCOPED_TRACE(to_yaml(job));
    const Outcome outcome = run_disturbed(job, number);
    expect_same_bits(outcome, expected);
    EXPECT_TRUE(outcome.facts.contains("traffic"));
  }
}

TEST(Offloading, GivesTheResidentBitsWithSkippedStepsAndEvaluations) {
  const TemporaryFolder folder;
  Job job = poisoned_job(folder, {9, 7, 8, 10, 7, 8, 9, 10, 11, 7, 8, 7, 10, 9});
  job.train.global_batch = 2;
  job.train.micro_batch = 1;
  job.data.eval = folder.write("held.jsonl", R"({"input_ids": [4, 7, 5]})");
  job.train.eval_every = 5;
  const Outcome resident = run(job);
  ASSERT_EQ(std::ranges::count(resident.steps, true, &StepMetrics::skipped), 3);
  for (const Tier tier : {host, nvme}) {
    for (const IoEngine engine : kIoEngines) {
      job.offload.io = engine;
      const Outcome outcome = run_disturbed(all_on(tier, job), static_cast<uint64_t>(engine));
      expect_same_bits(outcome, resident);
      EXPECT_EQ(outcome.evaluations.at(5).loss, resident.evaluations.at(5).loss);
    }
  }
}

// More micro-batches than a tie period has, and a last step that leaves some empty.
TEST(Offloading, GivesTheResidentBitsInLongSteps) {
  Job job = deep_job(true, DType::bf16);
  job.train = {.epochs = 4, .global_batch = 70, .micro_batch = 1};
  expect_same_bits(run(all_on(host, job)), run(job));
}

TEST(Offloading, GivesTheResidentBitsWithSmallerState) {
  for (const auto& [precision, state] :
       {std::pair{DType::bf16, DType::bf16}, {DType::f32, DType::bf16}, {DType::bf16, DType::dynamic8}}) {
    Job job = deep_job(true, precision);
    job.optimizer.state = state;
    job.model.config.set("vocab_size", 1100);  // whose moments' scales take more than a block's bytes
    const Outcome resident = run(job);
    ASSERT_TRUE(std::isfinite(resident.steps.back().loss));
    expect_same_bits(run_disturbed(job, 3), resident);
    job.offload.host_updates = 0.5;
    expect_same_bits(run_disturbed(all_on(nvme, job), 1), resident);
    job.offload.optimizer = host;
    expect_same_bits(run_disturbed(job, 2), resident);
  }
}

TEST(Offloading, TracksFp32WithNarrowGradientsAndState) {
  Job job = reference_job("llama3");
  const Outcome exact = run(job);
  job.train.micro_batch = 1;
  job.parallel.wave = 2;
  job.offload.gradient_dtype = job.optimizer.state = DType::bf16;
  const Outcome on_host = run_disturbed(all_on(host, job), 1);
  expect_bf16_close(on_host, exact, reference_job("llama3"));
  job.offload.host_updates = 0;
  expect_same_bits(run_disturbed(all_on(nvme, job), 2), on_host);
}

TEST(Offloading, ChoosesTiersToFitABudget) {
  const TemporaryFolder folder;
  Job job = deep_job(true, DType::bf16);
  job.model.config.set("hidden_size", 128);
  job.model.config.set("num_hidden_layers", 12);
  job.output = folder.path();
  const Outcome resident = run(job);
  EXPECT_FALSE(resident.facts.contains("offload"));
  LoneJob lone{job};
  const int64_t scratch = lone.prepared.plan().plan.scratch_bytes,
                all = arena_bytes(lone.prepared.plan().programs)[0] - scratch;

  job.memory.device = scratch + all * 7 / 10;
  const Outcome most = run(job);
  EXPECT_TRUE(
      mentions(most.facts.at("offload"), {"parameters device, gradients device", " device + ", " host"}));
  expect_same_bits(most, resident);
  job.memory.device = scratch + all / 4;
  const Outcome little = run(job);
  EXPECT_TRUE(mentions(little.facts.at("offload"), {"optimizer host"}));
  EXPECT_TRUE(mentions(little.facts.at("plan"), {"waves of 4"}));
  EXPECT_TRUE(mentions(little.facts.at("tiers"), {"nvme 0"}));
  expect_same_bits(little, resident);
}

TEST(Offloading, StreamsExpertsThroughADeviceTooSmallForOneLayer) {
  const TemporaryFolder folder;
  Job job =
      with(deep_job(true, DType::bf16),
           "model.config: {model_type: qwen3_moe, vocab_size: 300, hidden_size: 64, intermediate_size: 8, "
           "num_hidden_layers: 2, num_attention_heads: 2, num_key_value_heads: 2, num_experts: 64, "
           "num_experts_per_tok: 4, moe_intermediate_size: 64, initializer_range: 0.1}");
  job.output = folder.path();
  const Outcome resident = run(job);
  constexpr int64_t kLayerBytes = int64_t{64} * 3 * 64 * 64 * (2 + 4);  // its experts' weights and gradients
  job.memory.device = LoneJob{job}.prepared.plan().plan.scratch_bytes + kLayerBytes / 2;
  for (const Recompute recompute : {Recompute::none, Recompute::full}) {
    job.offload.recompute = recompute;
    expect_same_bits(run_disturbed(job, 1), resident);
  }
}

TEST(Offloading, EvaluatesWithWeightsOnDisk) {
  Reporter reporter;
  const TemporaryFolder folder;
  Job job = deep_job(true, DType::bf16);
  job.data.eval = job.data.train;
  const Environment environment = {.cache_folder = folder.path()};
  EXPECT_EQ(evaluate(all_on(nvme, job), environment, reporter).loss,
            evaluate(job, environment, reporter).loss);
}

TEST(Offloading, RefusesToRoundGradientsThatMayStayOnTheDevice) {
  Job job = deep_job(true, DType::bf16);
  job.offload.gradient_dtype = DType::bf16;
  EXPECT_TRUE(refused([&] { run(job); }, {"offload.gradient_dtype", "Set offload.gradients"}));
}

// Its arenas would fit, but not the list of its actions.
TEST(Offloading, CountsItsProgramsInTheBudget) {
  Job job = all_on(host, deep_job(false, DType::bf16));
  job.train.global_batch = 4096;
  job.parallel.wave = 1;
  job.memory.host = resident_bytes() + (int64_t{160} << 20);
  EXPECT_TRUE(refused([&] { run(job); }, {"memory.host", "too little"}));
}

// Misbehaves from a given step on, or from the start.
struct Disk : SystemCalls, Observer {
  enum class Fault : uint8_t { slow, full, broken, corrupt, small };

  Disk(Fault fault, int64_t first_step) : fault(fault), first_step(first_step) {}

  void step_finished(const StepMetrics& metrics) override {
    steps.push_back(metrics);
    is_active = metrics.step + 1 >= first_step;
  }
  int64_t free_bytes(const std::filesystem::path& folder) override {
    return fault == Fault::small ? 100000 : SystemCalls::free_bytes(folder);
  }
  int64_t before_transfer(const IoRequest& attempt) override {
    const bool reads = attempt.direction == IoDirection::read;
    if (is_active && fault == Fault::slow) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (is_active && fault == (reads ? Fault::broken : Fault::full)) return reads ? -EIO : -ENOSPC;
    return std::ssize(attempt.memory);
  }
  void after_transfer(const IoRequest& moved) override {
    if (is_active && fault == Fault::corrupt && moved.direction == IoDirection::read)
      moved.memory[0] ^= std::byte{1};
  }

  void train_on(const TemporaryFolder& folder) {
    Job job = all_on(nvme, deep_job(true, DType::bf16));
    job.output = folder.path() / "run";
    job.offload.nvme_paths = {job.output / "scratch"};
    job.train.trace_steps = 3;
    train(job, {.cache_folder = folder.path() / "cache", .system_calls = this}, *this);
  }

  Fault fault;
  int64_t first_step;
  std::atomic<bool> is_active = false;
  std::vector<StepMetrics> steps;
};

// Step 4 is the last update and the export.
TEST(OffloadFaults, EndTheJobWithThePathAndLeaveNoModel) {
  const std::pair<Disk::Fault, const char*> faults[] = {{Disk::Fault::full, "No space left"},
                                                        {Disk::Fault::broken, "Input/output error"},
                                                        {Disk::Fault::corrupt, "checksum"}};
  for (const auto& [fault, cause] : faults) {
    for (const int64_t step : {2, 4}) {
      const TemporaryFolder folder;
      EXPECT_TRUE(fails([&, fault = fault] { Disk(fault, step).train_on(folder); }, {cause, "scratch"}));
      EXPECT_FALSE(std::filesystem::exists(folder.path() / "run/model"));
      EXPECT_TRUE(std::filesystem::is_empty(folder.path() / "run/scratch"));
    }
  }
}

TEST(OffloadFaults, TooLittleDiskIsFoundBeforeAnythingIsWritten) {
  const TemporaryFolder folder;
  EXPECT_TRUE(refused([&] { Disk(Disk::Fault::small, 1).train_on(folder); },
                      {"does not fit", "nvme:", "too little", "scratch"}));
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "run"));
}

// Over a hundred transfers follow each other in a step, and each sleeps.
TEST(OffloadWaits, ArePutDownToASlowDisk) {
  const TemporaryFolder folder;
  Disk disk(Disk::Fault::slow, 3);
  disk.train_on(folder);
  const StepMetrics& step = disk.steps.at(2);
  EXPECT_EQ(std::ranges::max_element(step.waits) - step.waits.begin(), static_cast<int>(WaitCause::disk));
  EXPECT_LT(std::accumulate(step.waits.begin(), step.waits.end(), 0.0), step.step_seconds);
  EXPECT_TRUE(
      mentions(contents_of(folder.path() / "run/metrics.jsonl"), {"wait_disk_seconds", "wait_seconds"}));
  EXPECT_TRUE(mentions(contents_of(folder.path() / "run/trace.json"),
                       {"optimizer_read", "host_update", "state_upload"}));
}

}  // namespace
}  // namespace strata
