#include <fmt/core.h>

#include "core/cuda/plugin_loader.h"
#include "tests/emulator/emulator.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

Job short_job() {
  Job job = reference_job("qwen3");
  job.train.steps = 4;
  job.train.precision = DType::bf16;
  return job;
}

TEST(EmulatedCuda, GivesTheSameBitsInAnyOrderOfStreamsAndThreads) {
  const auto run_with = [](uint64_t seed, Recompute recompute) {
    emulator::reset({.seed = seed});
    Job job = short_job();
    job.train.micro_batch = 1;
    job.offload.recompute = recompute;
    return run(job, open_cuda_device({.emulated = true}).get());
  };
  const Outcome lazy = run_with(0, Recompute::none);
  expect_same_bits(run_with(1, Recompute::selective), lazy);
  expect_same_bits(run_with(2, Recompute::full), lazy);
}

TEST(EmulatedCuda, TrainsWithOneNoticeWhereNothingCanBePinned) {
  Job job = short_job();
  job.train.steps = 1;
  job.device = DeviceChoice::cuda_emulated;
  emulator::reset({});
  const Outcome pinned = run(job);
  emulator::reset({.pinnable_bytes = 0});
  const Outcome unpinned = run(job);
  expect_same_bits(unpinned, pinned);
  ASSERT_EQ(unpinned.notices.size(), pinned.notices.size() + 1);
  EXPECT_TRUE(mentions(unpinned.notices.front(), {"cannot be pinned"}));
}

TEST(EmulatedCuda, Keeps8BitStateInAnyTier) {
  const Job job = with(short_job(), "train.steps: 3, optimizer.state: int8");
  const auto run_with = [&](uint64_t seed, const std::string& keys) {
    emulator::reset({.seed = seed});
    return run_in({.device = open_cuda_device({.emulated = true}).get(), .disturbance_seed = seed},
                  with(job, keys));
  };
  const Outcome resident = run_with(1, "offload.optimizer: device");
  expect_bf16_close(resident, run(job), job);
  expect_same_bits(run_with(2, "offload: {optimizer: nvme, host_updates: 0.5}"), resident);
}

TEST(EmulatedCuda, OffloadsWithTheResidentBitsAndNoRace) {
  using enum Tier;
  const auto run_with = [](uint64_t seed, const Job::Offload& offload) {
    emulator::reset({.seed = seed});
    Job job = short_job();
    job.train.micro_batch = 1;
    job.train.steps = 3;
    job.offload = offload;
    return run_in({.device = open_cuda_device({.emulated = true}).get(), .disturbance_seed = seed}, job);
  };
  const Outcome resident = run_with(0, {});
  expect_same_bits(run_with(0, {nvme, nvme, nvme, nvme, Recompute::full}), resident);
  expect_same_bits(run_with(0, {.parameters = host,
                                .gradients = host,
                                .optimizer = host,
                                .activations = host,
                                .host_updates = 0.5}),
                   resident);
  expect_same_bits(run_with(1, {.optimizer = nvme, .host_updates = 0.5}), resident);
  expect_same_bits(run_with(2, {.parameters = nvme, .gradients = host}), resident);
}

TEST(EmulatedCuda, ScoresOnlyTheAnswersOfConversations) {
  const Job job = with(Job(), R"(
      model: {tokenizer: bytes, config: {model_type: llama, hidden_size: 16, intermediate_size: 16,
                                         num_hidden_layers: 1, num_attention_heads: 1, vocab_size: 384}},
      data: {train: configs/chat/train.jsonl, chat_template: configs/chat/plain.jinja, sequence_length: 128, packing: false},
      train: {steps: 1, global_batch: 4, micro_batch: 4, precision: bf16})");
  emulator::reset({.count_traffic = true});
  const StepMetrics step = run(job, open_cuda_device({.emulated = true}).get()).steps.at(0);
  int64_t rows = 0;
  for (const emulator::Traffic& traffic : emulator::take_traffic()) {
    if (traffic.name == "cross_entropy")
      rows += traffic.written_bytes / (384 * 2 + 4);  // a gradient and a loss
  }
  EXPECT_LT(step.target_tokens, step.tokens / 2);
  EXPECT_EQ(rows, round_up(step.target_tokens, models::kTokenMultiple));
}

// The references' ranks are too low for the kernel that takes both products.
TEST(EmulatedCuda, FusedAdaptersTrackTheCpuInFp32) {
  Job job = with(reference_job("qwen3"), "model.lora.rank: 8, train.steps: 4");
  const Outcome expected = run(job);
  job.train.precision = DType::bf16;
  job.offload.recompute = Recompute::full;
  emulator::reset({.count_traffic = true});
  expect_bf16_close(run(job, open_cuda_device({.emulated = true}).get()), expected, job);
  EXPECT_GT(std::ranges::count(emulator::take_traffic(), "lora", &emulator::Traffic::name), 0);
}

TEST(EmulatedCuda, KernelsThatFailTheSelfTestAreReplacedAndNamed) {
  Job job = with(reference_job("qwen3"), "model.lora.rank: 8, train.steps: 4");
  const Outcome expected = run(job);
  job.train.precision = DType::bf16;
  job.device = DeviceChoice::cuda_emulated;
  emulator::reset({.faulty_tensor_cores = true});
  const Outcome outcome = run(job);
  emulator::reset({});
  expect_bf16_close(outcome, expected, job);
  ASSERT_EQ(outcome.notices.size(), expected.notices.size() + 2);
  EXPECT_TRUE(mentions(outcome.notices[0], {"self-test", "tiled attention", "7 times"}));
  EXPECT_TRUE(mentions(outcome.notices[1], {"self-test", "cuBLAS", "launches", "lora_"}));
}

TEST(EmulatedCuda, Fp8TracksTheCpuAndTakesMaximaFromTheKernelsThatWriteTheOperands) {
  const Job job = with(fp8_job(), "train.steps: 2, offload.recompute: none");
  emulator::reset({.count_traffic = true});
  const Outcome outcome = run(job, open_cuda_device({.emulated = true}).get());
  // In each of two steps and two blocks: four weights, attention's result, its gradient, and that of the
  // block.
  EXPECT_EQ(std::ranges::count(emulator::take_traffic(), "row_maxima", &emulator::Traffic::name), 2 * 2 * 7);
  expect_fp8_close(outcome, run(job), job);
  emulator::reset({.seed = 1});
  expect_same_bits(run(with(job, "offload.recompute: selective"), open_cuda_device({.emulated = true}).get()),
                   outcome);
}

TEST(EmulatedCuda, Fp8NeedsACardThatHasItAndPassesTheSelfTest) {
  const Job job = with(fp8_job(), "device: cuda-emulated");
  emulator::reset({.architecture = 86});
  EXPECT_TRUE(refused([&] { run(job); }, {"train.precision", "Emulated GPU", "8.9"}));
  emulator::reset({.faulty_fp8 = true});
  EXPECT_TRUE(fails([&] { run(job); }, {"self-test", "fp8_product"}));
  emulator::reset({});
}

// The thread that takes snapshots has waits of its own, which hold up nothing.
TEST(EmulatedCuda, SteadyStepAllocatesNothingAndWaitsOnlyForItsResults) {
  struct Counter : Observer {
    void step_finished(const StepMetrics& /*metrics*/) override { after_step.push_back(emulator::counts()); }
    void fact(std::string_view topic, std::string_view text) override {
      facts += fmt::format("{}: {}\n", topic, text);
    }
    std::vector<decltype(emulator::counts())> after_step;
    std::string facts;
  } counter;

  emulator::reset({});
  const TemporaryFolder folder;
  Job job = short_job();
  job.train.micro_batch = 1;
  job.device = DeviceChoice::cuda_emulated;  // by name, so through the self-test
  job.output = folder.path() / "run";
  train(job, {.cache_folder = folder.path() / "cache"}, counter);

  EXPECT_TRUE(mentions(counter.facts, {"device: ", "attention: "}));
  const auto &before = counter.after_step.at(2), &after = counter.after_step.at(3);
  EXPECT_GT(after.launches, before.launches);
  EXPECT_EQ(after.allocations, before.allocations);
  EXPECT_EQ(after.synchronizations - before.synchronizations, 1);
}

}  // namespace
}  // namespace strata
