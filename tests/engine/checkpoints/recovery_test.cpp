// Stopping on request and bad steps, in one process.

#include <fmt/format.h>

#include <csignal>
#include <thread>

#include "engine/folder/events.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

class Recovering : public Resuming {
 protected:
  std::vector<RunEvent> events(const fs::path& name) const { return EventLog(at(name)).read(); }

  std::string kinds(const fs::path& name) const {
    std::string text;
    for (const RunEvent& event : events(name))
      text += fmt::format("{} {}; ", event.kind, event.number("step"));
    return text;
  }

  // A row for each step. The model learns the usual one at once, and is then surprised by the others.
  void use_rows(const std::string& name, const std::string& pattern) {
    std::string rows;
    for (const char kind : pattern)
      rows +=
          kind == '.' ? "{\"input_ids\": [1, 2, 3, 4, 5, 6]}\n" : "{\"input_ids\": [9, 30, 8, 21, 7, 15]}\n";
    set(fmt::format(
        "data: {{train: '{}', eval: auto, shuffle: false}}, train: {{global_batch: 1, steps: 30}}, "
        "optimizer: {{lr: 0.03, schedule: constant}}",
        folder.write(name, rows).string()));
  }
};

TEST_F(Recovering, EachKindOfRequestSavesAndStops) {
  set("train.eval_every: 2, checkpoint: {every: 0, memory_every: 1}");
  start("straight", "checkpoint.every: 100");
  const Start signalled =
      start("cut", "", [&](int64_t step) { stop_signal.number = step == 2 ? SIGUSR1 : 0; });
  EXPECT_EQ(signalled.ending, Ending::stopped);
  EXPECT_TRUE(mentions(signalled.facts.at("stopped"), {"after step 2, by SIGUSR1"})) << "in its evaluation";
  stop_signal.number = 0;

  const Start filed = start("cut", "", [&](int64_t /*step*/) { folder.write("cut/STOP", ""); });
  EXPECT_TRUE(mentions(filed.facts.at("stopped"), {"after step 4, by the STOP file"}));
  EXPECT_FALSE(fs::exists(at("cut/STOP")));
  EXPECT_TRUE(mentions(start("cut", "train.time_limit: 0.001s").facts.at("stopped"),
                       {"after step 5, by train.time_limit"}));
  EXPECT_EQ(start("cut", "train.time_limit: 1h, checkpoint.every: 100").ending, Ending::finished);
  expect_same_run("cut", "straight");
  EXPECT_EQ(kinds("cut"), "start 0; stop 2; start 2; stop 4; start 4; stop 5; start 5; finish 10; ");
}

TEST_F(Recovering, AFailureIsRecordedWithWhatItCost) {
  const auto die_once_saved = [&](int64_t step) {
    if (step != 5) return;
    while (!fs::exists(saved("run", 4))) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    throw Died();
  };
  EXPECT_THROW(start("run", "checkpoint.every: 2", die_once_saved), Died);
  File::append_to(at("run/events.jsonl")).write("{\"event\":\"to");
  start("run");
  ASSERT_EQ(kinds("run"), "start 0; failure 6; start 4; finish 10; ");
  const std::vector<RunEvent> all = events("run");
  EXPECT_EQ(all[2].number("lost_steps"), 1);
  EXPECT_NEAR(all[2].number("recovery_seconds"), all[2].time - all[1].time, 0.002);
}

// In mid-run, and in the last save, which the job waits for.
TEST_F(Recovering, ASaveWhoseFolderIsTakenLeavesTheNewOneAlone) {
  set("export.at_end: false");
  for (const int64_t step : {4, 10}) {
    const std::string name = checkpoint::name_of_step(step);
    const fs::path run = at(name), next = at("next");
    fs::create_directories(next / "checkpoints" / (name + ".partial"));
    files.before_write = [&](const fs::path& /*path*/) {
      if (!fs::exists(next)) return;
      fs::rename(run, fs::path(run) += ".moved");
      fs::rename(next, run);
    };
    EXPECT_TRUE(
        fails([&] { start(run, fmt::format("checkpoint.every: {}", step)); }, {"run folder", "removed"}));
    EXPECT_EQ(files.list(run / "checkpoints"), std::vector{name + ".partial"});
    EXPECT_TRUE(fs::is_empty(run / "checkpoints" / (name + ".partial")));
  }
}

// `strata launch` would restart a job that gave any other cause.
TEST_F(Recovering, AnErrorThatFollowsFromTheLossOfTheFolderNamesTheLoss) {
  files.before_write = [&](const fs::path& /*path*/) {
    fs::rename(at("run"), at("moved"));
    throw Error("No such file.");
  };
  EXPECT_TRUE(
      fails([&] { start("run", "checkpoint.every: 10, export.at_end: false"); }, {"run folder", "removed"}));
}

TEST_F(Recovering, TheShareOfTrainingCountsFailuresButNotPauses) {
  folder.write("run/metrics.jsonl",
               "{\"step\":1,\"step_seconds\":30.0}\n{\"step\":2,\"step_seconds\":60.0}\n{\"step\":3");
  const EventLog log(at("run"));
  log.add("start", {{"start_up_seconds", 10}}, 1010);
  log.add_failure({"lost"}, 1050);
  log.add("start", {{"start_up_seconds", 10}}, 1070);
  log.add("stop", {}, 1080);
  log.add("start", {{"start_up_seconds", 5}}, 5005);
  log.add("finish", {}, 5040);
  EXPECT_DOUBLE_EQ(log.training_share(), 90.0 / (80 + 40));
  EXPECT_EQ(log.last_step(), 2);
}

TEST_F(Recovering, ASkippedStepNamesItsTensorAndSample) {
  const TemporaryFolder model;
  for (const char* tier : {"device", "nvme"}) {
    job = poisoned_job(model, {7, 8, 9, 7});
    start(tier, fmt::format("offload: {{parameters: {0}, gradients: {0}}}", tier));
    EXPECT_TRUE(mentions(
        events(tier).at(1).text("cause"),
        {"Step 3 is skipped", "weights of 'model.embed_tokens.weight'", "first gradient", "sample 2."}));
  }
}

TEST_F(Recovering, ASpikeGoesBackAndPassesOverItsData) {
  set("checkpoint.every: 10");
  use_rows("clean.jsonl", std::string(60, '.'));
  start("clean");
  use_rows("spiky.jsonl", std::string(24, '.') + 'x' + std::string(35, '.'));
  set("recovery.spike_factor: 3");
  start("run");
  EXPECT_EQ(kinds("run"), "start 0; rollback 25; start 20; finish 30; ");
  EXPECT_TRUE(bytes_of("run/model/model.safetensors") == bytes_of("clean/model/model.safetensors"));
  EXPECT_EQ(inspect_checkpoint(at("run")).manifest.progress.data_position, 32);

  // A crash right after going back does not lead into the spike again.
  int64_t visits = 0;
  EXPECT_THROW(start("cut", "",
                     [&](int64_t step) {
                       if (step == 22 && ++visits == 2) throw Died();
                     }),
               Died);
  start("cut");
  expect_same_run("cut", "run");
  EXPECT_EQ(std::ranges::count(events("cut"), "rollback", &RunEvent::kind), 1);
}

TEST_F(Recovering, ASpikeCostsAnEpochOnlyItsOwnBatches) {
  use_rows("spiky.jsonl", std::string(24, '.') + 'x' + std::string(5, '.'));
  start("run", "train: {steps: auto, epochs: 1}, recovery.spike_factor: 3");
  EXPECT_EQ(kinds("run"), "start 0; rollback 25; start 0; finish 28; ");
}

TEST_F(Recovering, AFailureDoesNotCarryTheRunPastItsStop) {
  const std::string keys = "train.stop_after: 4, train.eval_every: 4";
  start("run", keys);
  fs::remove(at("run/events.jsonl"));
  EXPECT_EQ(start("run", keys).ending, Ending::stopped);
  EXPECT_EQ(start("run", keys).ending, Ending::finished);
}

TEST_F(Recovering, SpikesThatOtherDataDoesNotCureEndTheJob) {
  use_rows("spiky.jsonl", std::string(24, '.') + std::string(30, 'x'));
  EXPECT_THROW(start("run", "checkpoint.every: 10, recovery.spike_factor: 3"), Error);
  EXPECT_TRUE(mentions(events("run").back().text("cause"), {"gone back 3 times"}));
  EXPECT_EQ(events("run").back().number("would_repeat"), 1);
}

}  // namespace
}  // namespace strata
