#include <fmt/format.h>

#include "engine/checkpoints/tools.h"
#include "launcher/job_file.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

// Rows of 8 tokens in one source and of 5 in another, so that a step's tokens tell what it read.
class LongRun : public Resuming {
 protected:
  LongRun() {
    set(
        fmt::format("data: {{train: {}, sequence_length: 8, packing: true, eval: auto}}, train: {{steps: 12, "
                    "global_batch: 6}}, checkpoint.every: 0",
                    write_rows("web.jsonl", 8, 120)));
    math = write_rows("math.jsonl", 5, 120);
  }

  std::string write_rows(const std::string& name, int length, int count) {
    std::string text;
    for (int row = 0; row < count; ++row) {
      std::vector<int> ids(length);
      for (int i = 0; i < length; ++i) ids[i] = (row * 7 + i * (row % 5 + 1)) % 50;
      text += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ", "));
    }
    return folder.write(name, text);
  }

  static std::vector<int64_t> each(const Start& run, int64_t StepMetrics::*what) {
    std::vector<int64_t> values;
    values.reserve(run.steps.size());
    for (const StepMetrics& step : run.steps) values.push_back(step.*what);
    return values;
  }

  std::string three_phases() const {
    return fmt::format(
        "data.phases: [{{from: 5, train: {}}}, {{from: 75%, sequence_length: 16, global_batch: 2}}]", math);
  }

  std::string math;
};

using Counts = std::vector<int64_t>;

TEST_F(LongRun, TakesEachPhasesSourcesLengthAndBatch) {
  const Start run = start("run", three_phases());
  EXPECT_EQ(each(run, &StepMetrics::tokens), (Counts{48, 48, 48, 48, 48, 30, 30, 30, 30, 30, 30, 30}));
  EXPECT_EQ(each(run, &StepMetrics::sequences), (Counts{6, 6, 6, 6, 6, 6, 6, 6, 6, 2, 2, 2}));
  EXPECT_EQ(each(run, &StepMetrics::total_steps), Counts(12, 12));
  EXPECT_EQ(run.notices, std::vector<std::string>());
  EXPECT_EQ(bytes_of("run/events.jsonl").find("failure"), std::string::npos);
}

TEST_F(LongRun, HasTheBitsOfTheSameChangesMadeByHand) {
  set("checkpoint.every: 100");
  start("phases", "data.phases: [{from: 240 tokens, sequence_length: 16}]");
  start("by-hand", "train.stop_after: 5");
  start("by-hand", "data.sequence_length: 16, checkpoint.allow_changes: [data]");
  expect_same_run("phases", "by-hand");
}

TEST_F(LongRun, ResumesToTheSameBitsInEachPhaseAndInTheRamp) {
  set("train: {steps: auto, tokens: 420, batch_ramp: {from: 2, until: 4}}");
  set("data.phases: [{from: 5, train: " + math + "}, {from: 75%, sequence_length: 16, global_batch: 3}]");
  set("checkpoint.every: 1");
  const Start straight = start("straight");
  ASSERT_GT(straight.steps.size(), 12U);
  for (const int64_t last : {2, 3, 5, 6, 7, 11, 12}) die_after(last, "cut", "");
  start("cut");
  expect_same_run("cut", "straight");
  EXPECT_EQ(straight.steps.front().total_steps, std::ssize(straight.steps));
}

TEST_F(LongRun, StopsAtTheBorderOfAPhaseAndGoesOn) {
  set(three_phases() + ", checkpoint.every: 100");
  start("straight");
  EXPECT_EQ(start("cut", "train.stop_after: 5").ending, Ending::stopped);
  EXPECT_EQ(start("cut", "train.stop_after: 5").steps.front().step, 6);
  expect_same_run("cut", "straight");
}

TEST_F(LongRun, GoesBackAPhaseIfItsCheckpointsAreDamaged) {
  set(three_phases() + ", checkpoint.every: 1");
  start("straight");
  start("cut", "train.stop_after: 5");
  fs::resize_file(saved("cut", 5) / "rank-00000.bin", 4096);
  EXPECT_EQ(start("cut", "train.stop_after: 0").steps.front().step, 5);
  expect_same_run("cut", "straight");
}

TEST_F(LongRun, GainsALaterPhaseInMidRunButNotOtherData) {
  set("checkpoint.every: 100");
  start("straight", three_phases());
  start("cut", "train.stop_after: 3");
  EXPECT_TRUE(
      refuses("cut", three_phases() + ", data.train: " + write_rows("other.jsonl", 7, 9), {"data: was"}));
  start("cut", three_phases());
  expect_same_run("cut", "straight");
}

TEST_F(LongRun, RefusesBadPhasesBeforeTheFirstStep) {
  const std::pair<std::string, std::vector<std::string_view>> cases[] = {
      {"[{from: 50%, sequence_length: 16}, {from: 40%, sequence_length: 4}]", {"data.phases[1]", "overlaps"}},
      {"[{from: 50%, sequence_length: 16}, {from: 5, sequence_length: 4}]", {"data.phases[0]", "overlaps"}},
      {"[{from: 12, sequence_length: 16}]", {"data.phases[0]", "no step"}},
      {"[{from: 90%, train: missing.jsonl}]", {"missing.jsonl"}},
      {"[{from: 6, sequence_length: 4096}]", {"data.phases[0]", "4096", "positions"}},
      {"[{from: 6, global_batch: 2, micro_batch: 3}]", {"data.phases[0]", "micro_batch"}},
      {"[{from: 6, global_batch: 4096, micro_batch: 4096}], memory.device: 4MiB",
       {"data.phases[0]", "device"}},
      {"[{sequence_length: 16}]", {"data.phases[0]", "from"}},
      {"[{from: 6}]", {"data.phases[0]", "changes nothing"}},
      {"[{from: 6, length: 16}]", {"length"}},
      {"[{from: 0.5 epochs, train: " + math + "}]", {"data.phases[0].from", "epochs"}}};
  for (const auto& [phases, parts] : cases) {
    for (const std::string_view part : parts) EXPECT_TRUE(refuses("run", "data.phases: " + phases, {part}));
    EXPECT_FALSE(fs::exists(at("run/metrics.jsonl"))) << phases;
  }
}

TEST_F(LongRun, WritesAJobFileThatRepeatsAllItsPhases) {
  set("train.batch_ramp: {from: 2, until: 3}, checkpoint.every: 100, data.phases: [{from: 4, global_batch: "
      "2}, "
      "{from: 8, global_batch: 16, micro_batch: 8}]");
  start("first");
  job = launcher::read_job(at("first/job.yaml"));
  start("again");
  expect_same_run("first", "again");
}

TEST_F(LongRun, TakesNoPhasesHarderDataForASpike) {
  std::string easy;
  for (int row = 0; row < 60; ++row) easy += "{\"input_ids\": [1, 1, 1, 1]}\n";
  set(fmt::format("data: {{train: {}, phases: [{{from: 25, train: {}}}]}}",
                  folder.write("easy.jsonl", easy).string(), math));
  const Start run =
      start("run", "train.steps: 27, optimizer: {lr: 1e-2, schedule: constant}, recovery.spike_factor: 2");
  ASSERT_EQ(run.steps.size(), 27U);
  EXPECT_GT(run.steps[25].loss, 4 * run.steps[24].loss);
}

TEST_F(LongRun, RampsItsBatchWithoutSkippingASample) {
  set("train: {steps: auto, epochs: 0.5, global_batch: 8, batch_ramp: {from: 2, until: 6}}, optimizer.lr: 0");
  const Start ramp = start("ramp");
  EXPECT_EQ(each(ramp, &StepMetrics::sequences), (Counts{2, 2, 4, 4, 6, 6, 8, 8, 8, 8, 4}));
  EXPECT_EQ(each(ramp, &StepMetrics::total_steps), Counts(11, 11));
  const auto total_loss = [](const Start& run) {
    double sum = 0;
    for (const StepMetrics& step : run.steps) sum += step.loss * static_cast<double>(step.target_tokens);
    return sum;
  };
  const double expected = total_loss(start("even", "train.batch_ramp: off"));
  EXPECT_NEAR(total_loss(ramp), expected, 1e-6 * expected);
  EXPECT_TRUE(refuses("bad", "train.batch_ramp: {from: 8, until: 6}", {"train.batch_ramp", "global_batch"}));
}

TEST_F(LongRun, GivesEachHeldOutSetTheLossThatItHasAlone) {
  set("train.steps: 1");
  const std::string code = write_rows("code.jsonl", 3, 7);
  const Evaluation both =
      start("both", fmt::format("data.eval: [{{name: sums, path: {}}}, {}]", math, code)).evaluations.at(1);
  const Evaluation alone[] = {start("math", "data.eval: " + math).evaluations.at(1),
                              start("code", "data.eval: " + code).evaluations.at(1)};
  ASSERT_EQ(both.sets.size(), 2U);
  EXPECT_EQ(both.sets[0].name + both.sets[1].name, "sumscode");
  EXPECT_EQ(both.sets[0].loss, alone[0].loss);
  EXPECT_EQ(both.sets[1].loss, alone[1].loss);
  EXPECT_EQ(both.tokens, 120 * 4 + 7 * 2);
  EXPECT_DOUBLE_EQ(both.loss, (alone[0].loss * 480 + alone[1].loss * 14) / 494);
  EXPECT_TRUE(mentions(bytes_of("both/eval.jsonl"), {R"("sets":{"sums":{"loss":)"}));
  EXPECT_TRUE(refuses("twice", fmt::format("data.eval: [{0}, {0}]", code), {"two sets", "code"}));
  EXPECT_TRUE(refuses("odd", "data.eval: [{name: 'a<b', path: " + code + "}]", {"data.eval[0]", "a<b"}));
}

TEST_F(LongRun, NeverPrunesAMilestone) {
  const auto kept = [&] { return checkpoint::list_steps(real_file_system(), at("run/checkpoints")); };
  start("run", "checkpoint: {every: 2, keep: 1, keep_every: 3}, train.stop_after: 8");
  EXPECT_EQ(kept(), (Counts{8, 6, 3}));
  start("run", "checkpoint: {every: 2, keep: 1, keep_every: 0}");
  EXPECT_EQ(kept(), (Counts{12, 6, 3}));
}

TEST_F(LongRun, SavesAMilestoneThatACrashLeftOnlyInMemory) {
  set("checkpoint: {memory_every: 1, keep: 1, keep_every: 3}");
  die_after(4, "run", "");
  fs::remove_all(saved("run", 3));
  start("run", "train.stop_after: 5");
  EXPECT_EQ(checkpoint::list_steps(real_file_system(), at("run/checkpoints")), (Counts{5, 3}));
}

}  // namespace
}  // namespace strata
