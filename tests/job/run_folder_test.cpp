#include "engine/folder/run_folder.h"

#include <cmath>

#include "core/error.h"
#include "tests/support.h"

namespace strata {
namespace {

class RunFolderTest : public testing::Test {
 protected:
  RunFolderTest() {
    job.output = folder.path() / "runs" / "a";
    job.model.from = "owner/name";
    job.data.train = "/data/train.txt";
    job.train.steps = 10;
  }

  std::string contents(const char* name) const { return contents_of(job.output / name); }

  RunFolder start(const Job& resolved, int64_t step = 0) {
    RunFolder run(resolved);
    run.claim(resolved, step, reporter);
    run.rewind(step);
    return run;
  }

  void leave_unfinished(const Job& resolved) { start(resolved).append({.step = 1, .loss = 5.5}); }

  void expect_refused(Phrases parts) {
    EXPECT_TRUE(refused([&] { RunFolder(job).check_restart(job); }, parts));
    EXPECT_TRUE(refused([&] { start(job).finish(10); }, parts));
  }

  TemporaryFolder folder;
  Job job;
  RecordingReporter reporter;
};

TEST_F(RunFolderTest, CheckWritesNothing) {
  RunFolder(job).check_restart(job);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(RunFolderTest, LinesCanBeReadAtOnceAndKeepEveryBit) {
  RunFolder run = start(job);
  EXPECT_EQ(contents("job.yaml"), to_yaml(job));
  run.append(
      {.step = 1, .loss = 1.0 / 3, .grad_norm = std::nan(""), .tokens = int64_t{1} << 40, .skipped = true});
  const Json line = Json::parse(contents("metrics.jsonl"), "metrics");
  EXPECT_EQ(*line.find("loss")->real(), 1.0 / 3);
  EXPECT_TRUE(line.find("grad_norm")->is_null());
  EXPECT_EQ(*line.find("tokens")->integer(), int64_t{1} << 40);
  EXPECT_TRUE(*line.find("skipped")->boolean());
  run.append(0, {.loss = 2.5, .perplexity = 12.5, .tokens = 7});
  EXPECT_EQ(contents("eval.jsonl"), "{\"step\":0,\"loss\":2.5,\"perplexity\":12.5,\"tokens\":7}\n");
  EXPECT_TRUE(reporter.notices.empty());
}

TEST_F(RunFolderTest, TheModelAppearsOnlyWhenComplete) {
  RunFolder run = start(job);
  const auto write = [&](const fs::path& into) {
    EXPECT_TRUE(fs::is_empty(into));
    File::create(into / "weights").write("abc");
    EXPECT_FALSE(fs::exists(job.output / "model"));
  };
  const auto fail = [&](const fs::path& into) {
    write(into);
    throw Error("disk full");
  };
  EXPECT_THROW(run.publish(RunFolder::kModel, fail), Error);
  EXPECT_FALSE(fs::exists(job.output / "model"));
  run.publish(RunFolder::kModel, write);
  EXPECT_EQ(contents("model/weights"), "abc");
}

TEST_F(RunFolderTest, RefusesALiveRun) {
  const RunFolder live = start(job);
  expect_refused({"a running job"});
}

TEST_F(RunFolderTest, RefusesAFinishedRun) {
  {
    RunFolder run = start(job);
    run.append({.step = 1, .loss = 5.5});
    run.finish(10);
  }
  expect_refused({"finished run", "output=FOLDER"});
  EXPECT_TRUE(mentions(contents("metrics.jsonl"), {"5.5"}));
}

TEST_F(RunFolderTest, KeepsTheModelOfARunThatDiedJustAfterExport) {
  start(job).publish(RunFolder::kModel, [](const fs::path& /*into*/) {});
  expect_refused({"finished run"});
}

TEST_F(RunFolderTest, RefusesAnotherJobsRun) {
  job.optimizer.lr = 3e-4;
  leave_unfinished(job);
  job.optimizer.lr = 0.5;
  job.origins["optimizer.lr"] = "job.yaml:3";
  expect_refused({"another job", "optimizer.lr", "0.0003", "0.5"});
  EXPECT_TRUE(mentions(contents("metrics.jsonl"), {"5.5"}));
}

TEST_F(RunFolderTest, RefusesForeignFilesAndAddsNone) {
  folder.write("runs/a/metrics.jsonl", "mine");
  expect_refused({"no run folder", "metrics.jsonl"});
  EXPECT_EQ(contents("metrics.jsonl"), "mine");
  EXPECT_EQ(names_in(job.output).size(), 1);
}

TEST_F(RunFolderTest, RefusesARecordThatItCannotRead) {
  for (const char* record : {"{", "[]", R"({"format": 3, "finished": false, "job": {}})"}) {
    folder.write("runs/a/run.json", record);
    expect_refused({"run.json"});
  }
}

TEST_F(RunFolderTest, RefusesAFileInTheWay) {
  folder.write("runs", "");
  expect_refused({"is a file"});
}

TEST_F(RunFolderTest, RestartsTheSameJobHoweverItsAutosResolve) {
  Job resolved = job;
  resolved.train.precision = DType::bf16;
  resolved.threads = 8;
  leave_unfinished(resolved);
  folder.write("runs/a/notes.txt", "mine");
  folder.write("runs/a/model.partial/half", "");

  job.train.micro_batch = 1;
  RunFolder(job).check_restart(job);
  resolved.train.precision = DType::f32;
  resolved.threads = 2;
  const RunFolder again = start(resolved);
  ASSERT_EQ(reporter.notices.size(), 1U);
  EXPECT_TRUE(mentions(reporter.notices[0], {"restarts from step 0"}));
  EXPECT_EQ(contents("metrics.jsonl"), "");
  EXPECT_EQ(contents("notes.txt"), "mine");
  EXPECT_FALSE(fs::exists(job.output / "model.partial"));
}

TEST_F(RunFolderTest, AValueThatWasAskedForIsNoAuto) {
  job.data.sequence_length = 128;
  leave_unfinished(job);
  job.data.sequence_length = 256;
  job.origins["data.sequence_length"] = "job.yaml:3";
  expect_refused({"data.sequence_length", "128", "256"});
}

TEST_F(RunFolderTest, AResumeKeepsEachStepOnce) {
  std::string id;
  {
    RunFolder run = start(job);
    id = run.record().id;
    for (const int64_t step : {1, 2, 3}) run.append({.step = step});
    for (const int64_t step : {0, 3}) run.append(step, {});
  }
  const std::string lines = contents("metrics.jsonl");
  File::append_to(job.output / "metrics.jsonl").write("{\"step\":1");  // of step 10, say, and cut off
  EXPECT_TRUE(start(job, 3).has_evaluated(3));
  EXPECT_EQ(contents("metrics.jsonl"), lines);
  EXPECT_FALSE(start(job, 2).has_evaluated(2));
  EXPECT_EQ(contents("metrics.jsonl"), lines.substr(0, lines.find("{\"step\":3")));
  EXPECT_EQ(contents("eval.jsonl").find("step\":3"), std::string::npos);
  EXPECT_EQ(RunFolder(job).record().id, id);
  EXPECT_TRUE(reporter.notices.empty());
}

TEST(RunFolderRoom, MustHoldTheTrainedModel) {
  const TemporaryFolder folder;
  const Job job = {.output = folder.path() / "not/yet/there"};
  EXPECT_NO_THROW(RunFolder::check_room(job, 1000));
  EXPECT_TRUE(refused([&] { RunFolder::check_room(job, int64_t{1} << 60); },
                      {"free", "trained model needs", "export.at_end"}));
}

}  // namespace
}  // namespace strata
