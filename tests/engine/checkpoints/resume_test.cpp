#include <fmt/format.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "core/communicator.h"
#include "core/error.h"
#include "launcher/job_file.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

class ResumingWith : public Resuming, public testing::WithParamInterface<const char*> {};

// Step 4 ends an epoch, and step 6 is evaluated.
TEST_P(ResumingWith, GivesTheBitsOfAStraightRun) {
  set(GetParam());
  set("train.eval_every: 6");
  start("straight");
  for (const int64_t stop : {3, 4, 6}) {
    const Start part = start("cut", fmt::format("train.stop_after: {}", stop));
    EXPECT_EQ(part.ending, Ending::stopped);
    EXPECT_EQ(part.steps.back().step, stop);
    EXPECT_FALSE(fs::exists(at("cut/model")));
  }
  const Start rest = start("cut", "train.stop_after: 6");
  EXPECT_EQ(rest.ending, Ending::finished);
  EXPECT_EQ(rest.steps.front().step, 7);
  EXPECT_EQ(rest.changes, "");
  expect_same_run("cut", "straight");
}

INSTANTIATE_TEST_SUITE_P(
    Checkpoints, ResumingWith,
    testing::Values(
        "", "train: {precision: bf16, steps: auto, epochs: 2.3}, data.packing: true, train.global_batch: 7",
        "optimizer.state: bf16, train.precision: bf16", "optimizer.state: bf16, offload.optimizer: host",
        "optimizer.state: int8, train.precision: bf16",
        "train: {precision: bf16, micro_batch: 3}, offload: {parameters: nvme, gradients: host, optimizer: "
        "nvme}",
        "model.from: tests/references/llama3/model, train.precision: fp8",
        "model.from: tests/references/qwen3/model, offload: {parameters: host, optimizer: nvme}"));

TEST_F(Resuming, MovesBetweenBf16AndFp8) {
  set("model.from: tests/references/llama3/model");
  start("cut", "train: {precision: bf16, stop_after: 2}");
  EXPECT_TRUE(
      mentions(start("cut", "train: {precision: fp8, stop_after: 4}").changes, {"train.precision", "fp8"}));
  EXPECT_EQ(start("cut", "train.precision: bf16").steps.front().step, 5);
}

TEST_F(Resuming, MovesBetweenTiersWithTheSameBits) {
  set("train: {precision: bf16, micro_batch: 5}");
  start("straight");
  start("cut", "train.stop_after: 2, offload: {parameters: nvme, optimizer: nvme}");
  const Start second = start("cut", "train.stop_after: 5, offload: {optimizer: host}");
  EXPECT_TRUE(
      mentions(second.changes, {"offload.optimizer: from nvme to host", "train.stop_after: from 2 to 5"}));
  start("cut", "train.stop_after: 7");
  start("cut", "offload: {parameters: host, gradients: nvme, optimizer: nvme}");
  expect_same_run("cut", "straight");
}

TEST_F(Resuming, Keeps8BitStateInAnyTier) {
  job = with(reference_job("qwen3_moe"), "train: {steps: 4, micro_batch: 2}, optimizer.state: int8");
  start("straight");
  start("cut", "train.stop_after: 1, offload: {optimizer: nvme, host_updates: 0.5}");
  start("cut", "train.stop_after: 2, offload: {parameters: nvme, gradients: host, optimizer: nvme}");
  start("cut", "train.stop_after: 3, offload: {optimizer: host, host_updates: 0, recompute: full}");
  start("cut");
  expect_same_run("cut", "straight");
}

// Forgetting the moments at a change would miss by a third of the way or more.
TEST_F(Resuming, ChangesToAndFrom8BitState) {
  const Weights first = untrained(job), exact = start("straight").weights;
  start("cut", "train.stop_after: 2");
  start("cut", "train.stop_after: 4, optimizer.state: int8");
  start("cut", "train.stop_after: 6, optimizer.state: bf16");
  start("cut", "train.stop_after: 8, optimizer.state: int8");
  const Start last = start("cut", "optimizer.state: fp32");
  EXPECT_TRUE(mentions(last.changes, {"optimizer.state: from int8 to fp32"}));
  double missed = 0, travelled = 0;
  for (const auto& [name, values] : exact) {
    for (size_t i = 0; i < values.size(); ++i) {
      missed += std::pow(last.weights.at(name)[i] - values[i], 2);
      travelled += std::pow(first.at(name)[i] - values[i], 2);
    }
  }
  EXPECT_LT(std::sqrt(missed / travelled), 0.1);
}

class ResumingFamily : public Resuming, public testing::WithParamInterface<std::string> {};

TEST_P(ResumingFamily, KeepsItsBitsWhenOffloadedAndResumed) {
  job = with(reference_job(GetParam()), "train: {steps: 3, precision: bf16, micro_batch: 2}");
  start("straight");
  start("cut", "train.stop_after: 1");
  start("cut", "train.stop_after: 2, offload: {parameters: nvme, gradients: host, optimizer: nvme}");
  EXPECT_EQ(start("cut", "offload: {parameters: host, optimizer: host, recompute: full}").steps.size(), 1);
  expect_same_run("cut", "straight");
}

INSTANTIATE_TEST_SUITE_P(Checkpoints, ResumingFamily, testing::ValuesIn(kNewerFamilies),
                         [](const auto& info) { return info.param; });

// The CPU, posing as a device whose memory the host cannot reach.
class Distant final : public Device {
 public:
  Distant() { info_.shares_host_memory = false; }

  const DeviceInfo& info() const override { return info_; }
  std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) override { return cpu_->allocate(tier, bytes); }
  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override { return cpu_->adopt(pages); }
  std::unique_ptr<Stream> create_stream(StreamKind kind) override { return cpu_->create_stream(kind); }
  std::unique_ptr<Event> create_event(Timing timing) override { return cpu_->create_event(timing); }
  int64_t scratch_bytes(const Op& op) override { return cpu_->scratch_bytes(op); }
  std::string describe_attention(const ops::AttentionShape& shape, DType dtype) override {
    return cpu_->describe_attention(shape, dtype);
  }
  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return cpu_->connect(std::move(group));
  }

 private:
  std::unique_ptr<Device> cpu_ = open_cpu_device({.threads = 2, .disturbance_seed = 1});
  DeviceInfo info_ = cpu_->info();
};

// The embedding is larger than the buffer that it passes through.
TEST_F(Resuming, MovesStateToAndFromADeviceInSlices) {
  set("model: {from: auto, config: {model_type: gpt2, vocab_size: 70001, n_embd: 64, n_head: 2, n_layer: "
      "1}}, "
      "train: {steps: 2, global_batch: 1, precision: bf16}, data.eval: auto, optimizer.schedule: constant");
  start("straight");
  Distant device;
  Environment distant = environment();
  distant.device = &device;
  job.output = at("cut");
  job.train.stop_after = 1;
  Outcome outcome;
  for (const Ending ending : {Ending::stopped, Ending::finished})
    EXPECT_EQ(train(job, distant, outcome), ending);
  expect_same_run("cut", "straight");
}

TEST_F(Resuming, SharedMemoryCountsInTheHostsBudget) {
  set("model: {from: auto, config: {model_type: gpt2, n_embd: 1024, n_head: 2, n_layer: 2}}, memory.host: "
      "1GiB");
  // 77M parameters of 12 bytes, twice.
  EXPECT_TRUE(
      refuses("run", "checkpoint.memory_every: 1", {"memory.host", "1.74 GiB for checkpoint.memory_every"}));
}

TEST_F(Resuming, GoesOnFromEachLevelAndCleansUp) {
  start("straight");
  const std::string local = fmt::format("local_path: '{}', ", at("nvme").string());
  for (const auto& [keys, source] :
       {std::pair<std::string, const char*>{"memory_every: 1", "shared memory"},
        {local + "local_every: 1", "the local disk"},
        {"every: 1, keep: 1", "checkpoints/step-"},
        {local + "memory_every: 1, local_every: 2, every: 3", "shared memory"}}) {
    const std::string section = "checkpoint: {" + keys + "}";
    fs::remove_all(at("cut"));
    die_after(3, "cut", section);
    die_after(7, "cut", section);
    const Start rest = start("cut", section);
    EXPECT_TRUE(mentions(rest.facts.at("resumed"), {source}));
    EXPECT_GE(rest.steps.front().step, 4);
    expect_same_run("cut", "straight");
    for (const ListedCheckpoint& left : list_checkpoints(at("cut"), environment()))
      EXPECT_EQ(left.level, checkpoint::Level::run);
  }
}

TEST_F(Resuming, ANewRunInTheSameFolderSweepsWhatTheOldOneLeft) {
  die_after(5, "run", "checkpoint.memory_every: 1");
  const fs::path left = list_checkpoints(at("run"), environment()).at(0).path;
  die_after(2, "other", "checkpoint.memory_every: 1");
  EXPECT_TRUE(fs::exists(left));
  fs::remove_all(at("run"));
  EXPECT_EQ(start("run", "checkpoint.memory_every: 1").steps.front().step, 1);
  EXPECT_FALSE(fs::exists(left));
}

// The writer starts only once the step after has ended, and then crawls for as long as three more would take.
TEST_F(Resuming, ASlowWriterSavesTheStepThatWasAskedFor) {
  set("train.precision: bf16, checkpoint: {every: 3, keep: 0}, data.eval: auto");
  start("stopped", "train.stop_after: 3");
  const double step_seconds = start("stopped", "train.stop_after: 6").steps.back().step_seconds;
  for (const char* optimizer : {"device", "nvme"}) {
    std::atomic<int64_t> done = 0;
    std::atomic<int> writes = 0;
    files.before_write = [&](const fs::path& path) {
      if (path.parent_path().stem() != "step-00000003") return;
      while (done < 4) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (++writes <= 3)
        std::this_thread::sleep_for(std::chrono::duration<double>(std::max(step_seconds, 0.1)));
    };
    const Start slow =
        start(optimizer, fmt::format("offload.optimizer: {}", optimizer), [&](int64_t step) { done = step; });
    for (const int64_t step : {3, 6}) EXPECT_TRUE(same_state(saved(optimizer, step), saved("stopped", step)));
    EXPECT_GT(slow.steps.at(4).waits[static_cast<int>(WaitCause::checkpoint)], 0) << optimizer;
  }
}

TEST_F(Resuming, SkipsSharedMemoryWhileADiskCopiesFromIt) {
  std::atomic<int64_t> done = 0;
  files.before_write = [&](const fs::path& path) {
    while (path.native().starts_with(at("run").native()) && done < 9)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  const Start slow =
      start("run", "checkpoint: {memory_every: 1, every: 6, keep: 0}", [&](int64_t step) { done = step; });
  EXPECT_TRUE(mentions(join_lines(slow.notices), {"falling behind", "step 8 is not saved"}));
  start("stopped", "train.stop_after: 6");
  EXPECT_TRUE(same_state(saved("run", 6), at("stopped")));
}

TEST_F(Resuming, KeepsAdamsCountAndTheSkipsInARow) {
  const TemporaryFolder model;
  job = poisoned_job(model, {7, 9, 8, 9, 9, 7, 9});
  start("straight");
  for (const int64_t stop : {2, 3, 4}) start("cut", fmt::format("train.stop_after: {}", stop));
  EXPECT_EQ(inspect_checkpoint(at("cut")).manifest.progress.updates, 2);
  fs::copy(at("cut"), at("strict"), fs::copy_options::recursive);
  start("cut");
  expect_same_run("cut", "straight");
  EXPECT_THROW(start("strict", "recovery.max_skipped_steps: 2"), Error);
}

TEST_F(Resuming, AFailedSaveEndsTheJobAndLeavesTheEarlierOnes) {
  files.before_write = [](const fs::path& path) {
    if (path.parent_path().stem() == "step-00000006")
      throw Error("{}: No space left on device.", path.string());
  };
  EXPECT_TRUE(fails([&] { start("run", "checkpoint: {every: 2, keep: 1}"); },
                    {"step 6 could not be saved", "rank-00000.bin", "No space"}));
  EXPECT_EQ(files.list(at("run/checkpoints")), std::vector<std::string>{"step-00000004"});
  EXPECT_TRUE(verify_checkpoint(at("run")).faults.empty());
}

TEST_F(Resuming, FallsBackFromDamageInTheMiddleOfLoading) {
  set("offload.optimizer: nvme");
  start("straight");
  start("cut", "checkpoint.every: 3, train.stop_after: 6");
  const fs::path file = saved("cut", 6) / "rank-00000.bin";
  std::string bytes = contents_of(file);
  bytes.back() ^= 1;
  write_file_atomically(file, bytes);
  const Start rest = start("cut");
  EXPECT_TRUE(mentions(join_lines(rest.notices), {file.native(), "damaged"}));
  EXPECT_EQ(rest.steps.front().step, 4);
  expect_same_run("cut", "straight");
}

TEST_F(Resuming, RefusesAnotherModelTokenizerOrDataUnlessAllowed) {
  start("run", "train.stop_after: 3");
  const fs::path rows = folder.write("rows.jsonl", contents_of("tests/references/rows.jsonl"));
  const std::string moved = fmt::format("data.train: '{}'", rows.string());
  EXPECT_TRUE(mentions(start("run", moved + ", train.stop_after: 5").changes, {"data.train: from"}));

  File::append_to(rows).write("{\"input_ids\": [1, 2, 3]}\n");
  for (const auto& [keys, name] :
       {std::pair<std::string, const char*>{moved, "data: was"},
        {"seed: 1", "data: was"},
        {"data.sequence_length: 20", "data: was"},
        {"model: {from: auto, config: tests/references/gpt2/model/config.json}", "model: was"}}) {
    EXPECT_TRUE(refuses("run", keys, {name})) << keys;
  }
  EXPECT_TRUE(refuses("run", "model.from: tests/references/llama2/model, checkpoint.allow_changes: true",
                      {"does not fit the model", "missing"}));
  EXPECT_TRUE(refuses("run", "train.steps: 4", {"4 steps", "of step 5"}));
  EXPECT_TRUE(refuses("run", "checkpoint.resume: never", {"holds checkpoints"}));

  const Start allowed = start("run", moved + ", checkpoint.allow_changes: [data]");
  EXPECT_EQ(allowed.steps.front().step, 6);
  EXPECT_DOUBLE_EQ(allowed.steps.front().epoch, 10.0 / 41);
}

TEST_F(Resuming, AFinishedRunGoesOnOnlyIfItIsLengthened) {
  set("optimizer.schedule: constant, data.eval: auto");
  start("straight");
  start("run", "train.steps: 6");
  EXPECT_TRUE(refuses("run", "train.steps: 6", {"finished run of 6 steps"}));
  EXPECT_TRUE(mentions(start("run").changes, {"train.steps: from 6 to 10"}));
  expect_same_run("run", "straight");
}

TEST_F(Resuming, AnotherBatchGoesOnFromTheSameSample) {
  set("train: {steps: auto, epochs: 1}");
  start("run", "train.stop_after: 2");
  const Start rest = start("run", "train.global_batch: 8");
  ASSERT_EQ(rest.steps.size(), 3U);
  EXPECT_DOUBLE_EQ(rest.steps.front().epoch, 28.0 / 40);
  EXPECT_DOUBLE_EQ(rest.steps.back().epoch, 1);
}

TEST_F(Resuming, ANamedCheckpointForksOrRollsBack) {
  start("straight");
  start("run", "checkpoint.every: 2, train.stop_after: 6");
  const std::string named = fmt::format("checkpoint.resume: '{}'", saved("run", 4).string());
  EXPECT_EQ(start("fork", named + ", train.stop_after: 7").steps.front().step, 5);
  EXPECT_EQ(start("fork", named).steps.front().step, 8) << "the same command goes on from its own";
  EXPECT_TRUE(same_state(at("fork"), at("straight")));
  EXPECT_TRUE(refuses("straight", named, {"checkpoints of another run"}));
  EXPECT_TRUE(refuses("new", "checkpoint.resume: nowhere", {"nowhere", "no such folder"}));

  EXPECT_EQ(start("run", named).steps.front().step, 5);
  EXPECT_TRUE(fs::exists(saved("run", 6) += ".set-aside"));
  expect_same_run("run", "straight");
}

TEST_F(Resuming, ReusesTheChoicesThatDecideTheOrderOfSums) {
  set("data: {sequence_length: 32, packing: true}, train: {global_batch: 64, steps: 3}, data.eval: auto");
  const std::string tight =
      "memory.device: 4MiB, offload: {parameters: device, gradients: device, optimizer: device, "
      "activations: device, recompute: none}";
  const std::string plan = start("straight", tight).facts.at("plan");
  ASSERT_NE(start("roomy").facts.at("plan"), plan);
  start("cut", tight + ", train.stop_after: 1");
  EXPECT_EQ(start("cut", "train.stop_after: 2").facts.at("plan"), plan);
  start("cut");
  expect_same_run("cut", "straight");

  start("squeezed", "train.stop_after: 1");
  EXPECT_TRUE(mentions(join_lines(start("squeezed", tight).notices), {"no longer fit"}));
}

TEST_F(Resuming, SavesByTime) {
  const auto pause = [](int64_t /*step*/) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
  start("often", "checkpoint: {every: 0.001s, keep: 0}", pause);
  EXPECT_GT(list_checkpoints(at("often"), environment()).size(), 1U);
  start("seldom", "checkpoint: {keep: 0}");
  EXPECT_EQ(list_checkpoints(at("seldom"), environment()).size(), 1U);
  start("never", "checkpoint.every: 0");
  EXPECT_FALSE(fs::exists(at("never/checkpoints")));
}

TEST_F(Resuming, FormatOneStillResumes) {
  const fs::path kept = "tests/engine/checkpoints/format-1";
  job = read_job(kept / "job.yaml", {"checkpoint.resume=" + (kept / "step-00000003").string()});
  const Json losses = Json::read(kept / "losses.json");
  const Start rest = start("run");
  ASSERT_EQ(rest.steps.size(), 5U);
  for (const StepMetrics& step : rest.steps)
    EXPECT_NEAR(step.loss, *losses.array()->at(step.step - 1).real(), 1e-5 * step.loss) << step.step;
}

}  // namespace
}  // namespace strata
