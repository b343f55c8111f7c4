// A run that goes on: with other settings, with forgotten ones, and from what the first release wrote.

#include "tests/checkpoint/manifest_bytes.h"
#include "tests/jobs/bare_job.h"

namespace strata {
namespace {

using GoingOn = BareJob;

std::vector<int> from_to(int first, int end) {
  std::vector<int> numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

class GoingOnInABlend : public BareJob {
 protected:
  GoingOnInABlend() {
    write_rows("a.jsonl", from_to(2, 42));
    write_rows("b.jsonl", from_to(42, 82));
    write_rows("c.jsonl", from_to(82, 122));
  }

  Words blend(const char* a, const char* b, const char* c) const {
    return train + Words{"train.steps=40", "train.global_batch=1", "data.packing=false",
                         "data.sequence_length=128",
                         fmt::format("data.train=[{{path: a.jsonl, weight: {}}}, {{path: b.jsonl, weight: "
                                     "{}}}, {{path: c.jsonl, weight: {}}}]",
                                     a, b, c)};
  }

  const std::string allow = "checkpoint.allow_changes=[data]";
};

TEST_F(GoingOnInABlend, OtherWeightsRepeatNoRow) {
  stop(blend("1", "1", "1") + Words{"train.stop_after=12"});
  stop(blend("1.001", "1", "1") + Words{"train.stop_after=24", allow});
  stop(blend("0", "1", "0") + Words{"train.stop_after=30", allow});
  succeed(blend("1", "0", "1") + Words{allow});
  const std::vector<double> rows = metric("tokens");
  EXPECT_EQ(std::set(rows.begin(), rows.end()).size(), 40U);
  for (int step = 24; step < 40; ++step) EXPECT_EQ(rows[step] >= 42 && rows[step] < 82, step < 30) << step;
}

TEST_F(GoingOnInABlend, TurningASourceOffLeavesTheEpochWhereItWas) {
  stop(blend("1", "1", "8") + Words{"train.epochs=1", "train.stop_after=90"});
  succeed(blend("0", "0", "1") + Words{"train.epochs=1", allow});
  EXPECT_EQ(metric("step").size(), 120U);
}

TEST_F(GoingOnInABlend, WeightsInTheSameRatioAreTheSameData) {
  succeed(blend("6", "3", "1") + Words{"output=straight"});
  stop(blend("6", "3", "1") + Words{"train.stop_after=13"});
  succeed(blend("0.6", "0.3", "0.1"));
  EXPECT_EQ(metric("loss"), column("straight/metrics.jsonl", "loss"));
  fs::remove_all(at("run"));
  EXPECT_TRUE(refuses(blend("0", "0", "0"), {"data.train", "weight of 0"}));
}

TEST_F(GoingOnInABlend, AnEpochStaysWholeAcrossLengthsAndNewSources) {
  const Words job = train + Words{"train.epochs=1", "train.global_batch=3", allow};
  stop(job + Words{"data.train=[a.jsonl, b.jsonl]", "data.sequence_length=32", "train.stop_after=10"});
  stop(job + Words{"data.train=[a.jsonl, b.jsonl]", "data.sequence_length=100", "train.stop_after=13"});
  succeed(job + Words{"data.train=[c.jsonl, a.jsonl, b.jsonl]", "data.sequence_length=64"});
  EXPECT_EQ(total("tokens"), 120 * (2 + 121) / 2);
  EXPECT_EQ(total("target_tokens"), total("tokens") - 120);
  EXPECT_NEAR(metric("epoch").back(), 1, 1e-12);
}

TEST_F(GoingOn, ABudgetOfTokensIsMetAfterAChangeOfLength) {
  folder.write("text.txt", std::string(20000, 'a'));
  for (const auto& [step, length] : {std::pair(40, 128), {80, 256}}) {
    fs::remove_all(at("run"));
    const Words job = train + Words{"data.train=text.txt", "train.tokens=12800", "train.global_batch=2"};
    stop(job + Words{"data.sequence_length=64", fmt::format("train.stop_after={}", step)});
    succeed(job + Words{fmt::format("data.sequence_length={}", length), "checkpoint.allow_changes=[data]"});
    EXPECT_GE(total("tokens"), 12800);
    EXPECT_LT(total("tokens") - metric("tokens").back(), 12800);
  }
}

TEST_F(GoingOn, TheRateFollowsTheBudgetAcrossAChangeOfBatch) {
  write_rows("rows.jsonl", std::vector(128, 16));
  for (const char* budget : {"train.tokens=2048", "train.epochs=1"}) {
    fs::remove_all(at("run"));
    const Words job =
        train + Words{budget, "data.sequence_length=16", "optimizer.lr=0.004", "optimizer.schedule=linear"};
    stop(job + Words{"train.global_batch=4", "train.stop_after=8"});
    succeed(job + Words{"train.global_batch=32"});
    const std::vector<double> rates = metric("lr");
    ASSERT_EQ(rates.size(), 11U);
    for (int step = 8; step < 11; ++step) EXPECT_DOUBLE_EQ(rates[step], 0.001 * (11 - step)) << budget;
  }
}

TEST_F(GoingOn, AKeyThatIsNotGivenKeepsTheRunsValue) {
  const Words keys = {
      "train.steps=10", "train.global_batch=2", "data.sequence_length=8", "optimizer.lr=5e-5",
      "seed=3",         "checkpoint.keep=0",    "checkpoint.every=1",     "optimizer.betas=[0.5, 0.6]"};
  succeed(train + keys + Words{"output=straight"});
  stop(train + keys + Words{"train.stop_after=3"});
  stop(train + Words{"train.stop_after=6"});
  succeed(train);
  EXPECT_EQ(checkpoints().size(), 10U);
  EXPECT_EQ(metric("lr"), column("straight/metrics.jsonl", "lr"));
  succeed({"ckpt", "diff", "run", "straight"});
}

TEST_F(GoingOn, ADroppedOverrideDoesNotGiveWayToTheFile) {
  File::append_to(at("job.yaml")).write("checkpoint: {every: 1, keep: 1}\n");
  const Words job = {"train", "job.yaml"};
  const Words overrides = {"optimizer.lr=0.5", "checkpoint.keep=0", "train.epochs=9"};
  const std::pair<const char*, const char*> values[] = {
      {"lr=0.5", "lr=0.01"}, {"keep=0", "keep=1"}, {"epochs=9", "steps=4"}};
  stop(job + overrides + Words{"train.stop_after=3"});
  const std::string record = contents("run/run.json");
  for (int dropped = 0; dropped < 3; ++dropped) {
    Words rest = overrides;
    rest.erase(rest.begin() + dropped);
    EXPECT_TRUE(exits(run(job + rest), 2, {values[dropped].first, values[dropped].second}));
  }
  EXPECT_EQ(contents("run/run.json"), record);
  EXPECT_EQ(checkpoints().size(), 3U);

  // An edit of the file is meant.
  std::string text = contents("job.yaml");
  folder.write("job.yaml", text.replace(text.find("1e-2"), 4, "2e-2"));
  succeed(job + Words{"checkpoint.keep=0", "train.epochs=9"});
  EXPECT_TRUE(mentions(start_event("changes"), {R"({"key":"optimizer.lr","from":"0.5","to":"0.02"})"}));
}

// The first release trained the job that its search gave, so format 1 has a searched plan as if it were
// given.
TEST_F(GoingOn, TwoRanksKeepThePlanThatTheFirstReleaseSearched) {
  const Words job = {"launch", "-n", "2", "job.yaml", "train.global_batch=4"};
  const Words plan = {"parallel.stages=[{ranks: [0, 1], batch_shares: [3, 1]}]", "parallel.zero=1",
                      "train.micro_batch=1"};
  const Words variables = {kPath, "OMPI_MCA_btl=self,vader"};
  ASSERT_TRUE(exits(run(job + plan + Words{"train.stop_after=2"}, variables), 75));

  const fs::path manifest = "run/checkpoints/step-00000002/manifest.pb";
  std::string bytes = contents(manifest);
  bytes.at(checkpoint::kFormatOffset) = 1;
  folder.write(manifest, checkpoint::with_checksum(bytes));
  Json record = Json::read(at("run/run.json"));
  record.set("format", 1);
  record.set("settings", Json());
  folder.write("run/run.json", record.dump());

  ASSERT_TRUE(exits(run(job, variables), 0));
  EXPECT_EQ(start_event("step"), "2");
  EXPECT_TRUE(mentions(contents("run/job.yaml"), {"batch_shares: [3.0, 1.0]", "zero: 1", "micro_batch: 1"}));
}

// See format-1/README.md.
class GoingOnFromFormat1 : public BareJob {
 protected:
  GoingOnFromFormat1() { fs::copy("tests/jobs/format-1", folder.path(), fs::copy_options::recursive); }
};

TEST_F(GoingOnFromFormat1, TheRunKeepsItsSettingsRatesAndOrder) {
  stop({"train", "release.yaml", "train.stop_after=9"});
  succeed({"train", "release.yaml"});
  EXPECT_EQ(metric("tokens"), column("straight.jsonl", "tokens"));
  const std::vector<double> rates = column("straight.jsonl", "lr"), losses = column("straight.jsonl", "loss");
  ASSERT_EQ(metric("lr").size(), rates.size());
  for (size_t step = 0; step < rates.size(); ++step) {
    EXPECT_NEAR(metric("lr")[step], rates[step], 1e-15);
    EXPECT_NEAR(metric("loss")[step], losses[step], 1e-5 * losses[step]);
  }
  EXPECT_EQ(checkpoints().size(), 6U) << "steps 5, 6, 8, 9, 10 and 12";
}

TEST_F(GoingOnFromFormat1, OtherWeightsDoNotStartItsSourcesAgain) {
  succeed({"train", "release.yaml",
           "data.train=[{path: a.jsonl, weight: 3.000001}, {path: b.txt, weight: 1}]",
           "checkpoint.allow_changes=[data]", "train.steps=6"});
  EXPECT_NEAR(metric("loss").at(5), column("straight.jsonl", "loss").at(5), 1e-4);
}

TEST_F(GoingOnFromFormat1, AnEditOfTheFileDoesNotHideADroppedKeep) {
  File::append_to(at("release.yaml")).write("checkpoint: {keep: 1}\n");
  EXPECT_TRUE(exits(run({"train", "release.yaml"}), 2, {"keep=1", "keep=0"}));
}

TEST_F(GoingOnFromFormat1, AConfigThatIsNowRefusedOpensAsWhatWasTrained) {
  succeed({"generate", "not-causal", "--prompt", "a", "--max-tokens", "1"});
  succeed({"ckpt", "export", "not-causal", "--to", "hf", "--out", "export"});
  EXPECT_EQ(Json::read(at("export/config.json")).find("is_causal"), nullptr);
}

TEST_F(GoingOnFromFormat1, ItsClusterFileIsPlannedFor) {
  EXPECT_TRUE(
      mentions(succeed({"plan", "release.yaml", "--cluster", "cluster.yaml", "--json"}), {"\"plans\":[{"}));
}

}  // namespace
}  // namespace strata
