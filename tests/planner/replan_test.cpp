// What follows from the ranks' measured paces. No clock is read: the times are given.

#include "engine/recovery/replan_rule.h"
#include "engine/recovery/stragglers.h"
#include "planner/measured_speeds.h"
#include "planner/plan_job.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

using Speeds = std::vector<double>;

std::vector<Pace> steady(const std::vector<double>& seconds) {
  std::vector<Pace> paces;
  paces.reserve(seconds.size());
  for (const double each : seconds) paces.push_back({each, each, each, each});
  return paces;
}

TEST(Stragglers, AreNamedOnceWithTheirCost) {
  Stragglers stragglers({.stages = {{.ranks = {0, 1, 2}, .batch_shares = {1, 1, 1}}}}, 4);
  EXPECT_TRUE(stragglers.judge(steady({2, 1, 1})).empty()) << "the first has two micro-batches";
  const std::vector<Straggler> found = stragglers.judge(steady({2, 1, 3}));
  ASSERT_EQ(found.size(), 1U);
  EXPECT_EQ(found[0].rank, 2);
  EXPECT_DOUBLE_EQ(found[0].lost_seconds, 1) << "the step takes 3 s where it took 2";
  EXPECT_TRUE(stragglers.judge(steady({2, 1, 3})).empty());
}

TEST(Stragglers, AreNotStagesOfOtherSizesNorSingleFastSteps) {
  Stragglers stragglers({.stages = {{.ranks = {0}}, {.ranks = {1}}}}, 4);
  EXPECT_TRUE(stragglers.judge(steady({1, 2})).empty());
  EXPECT_TRUE(stragglers.judge(std::vector<Pace>{{1, 1, 1, 1}, {2, 3, 9, 2}}).empty());
  EXPECT_EQ(stragglers.judge(std::vector<Pace>{{1, 1, 1, 1}, {3, 3, 3, 2}}).at(0).rank, 1);
}

TEST(Stragglers, AreNotMadeByARankThatRecovers) {
  Stragglers stragglers({.stages = {{.ranks = {0, 1}, .batch_shares = {2, 1}}}}, 3, Speeds{1, 0.5});
  EXPECT_TRUE(stragglers.judge(steady({2, 2})).empty());
  EXPECT_TRUE(stragglers.judge(steady({2, 1})).empty());
}

TEST(Stragglers, AreNotMadeByWaitsForWhatHostsShare) {
  for (int number = 0; number < kWaitCauseCount; ++number) {
    WaitSeconds waits = {};
    waits[number] = 2;
    const bool is_own = kWaitCauseNames[number] == "link" || kWaitCauseNames[number] == "host_update";
    EXPECT_EQ(busy_part_of(3, waits), is_own ? 3 : 1) << kWaitCauseNames[number];
  }
}

// A job of 24 sequences on two running cards.
class MeasuredSpeeds : public testing::Test {
 protected:
  void set(const std::string& keys) {
    planning.emplace("nodes: [{gpu: [A100-80GB, A100-80GB], host_memory: 512GiB}]",
                     "train.global_batch: 24, " + keys);
  }
  Request request() const {
    return {planning->job, planning->model, planning->problem.optimizer, Purpose::train, true};
  }
  Cluster at(const Speeds& speeds) const { return with_speeds(planning->cluster, speeds); }
  Choice best_at(const Speeds& speeds) const {
    return plan_job({request(), at(speeds)}).plans.front().choice;
  }
  double gain(const Choice& choice, const Speeds& speeds) const {
    return gain_of_best_plan({request(), at(speeds)}, choice);
  }
  Speeds measure(const Choice& choice, const std::vector<double>& seconds) const {
    return measured_speeds({request(), planning->cluster}, choice, seconds, Speeds{1, 1});
  }

  std::optional<Planning> planning;
};

TEST_F(MeasuredSpeeds, TakeWorkFromASlowRankAndGiveItBack) {
  set("parallel: {pipeline: 1, tensor: 1, zero: 0, schedule: 1f1b}, train.micro_batch: 4");
  const Choice even = best_at({1, 1});
  EXPECT_EQ(measure(even, {1, 1.1}), (Speeds{1, 1}));
  const Speeds slow = measure(even, {1, 2});
  EXPECT_EQ(slow, (Speeds{1, 0.5}));
  EXPECT_EQ(gain(even, {1, 1}), 0);
  EXPECT_NEAR(gain(even, slow), 1.0 / 3, 0.06) << "12 sequences at half speed become 8";

  const Choice uneven = best_at(slow);
  const std::vector<int64_t>& shares = uneven.stages.at(0).batch_shares;
  EXPECT_NEAR(static_cast<double>(shares.at(0)) / static_cast<double>(shares.at(1)), 2, 0.01);
  EXPECT_EQ(uneven.settings.micro_batch, 4);
  // It has half the sequences, but the same update.
  const double ratio = measure(uneven, {1, 1}).at(1);
  EXPECT_TRUE(ratio > 0.5 && ratio < 0.55) << ratio;
  EXPECT_EQ(gain(uneven, slow), 0);
  EXPECT_EQ(measure(uneven, {2, 1}), (Speeds{1, 1}));
  EXPECT_NEAR(gain(uneven, {1, 1}), 0.25, 0.06) << "16 sequences become 12";
}

TEST_F(MeasuredSpeeds, LeaveTheKeysThatTheJobFixes) {
  set("parallel: {stages: [{ranks: [0, 1]}], zero: 0}, train.micro_batch: 4");
  EXPECT_LT(gain(best_at({1, 1}), {1, 0.5}), 0.02);
}

// A restart takes 10 s, and each sample 4 s.
class Rule : public testing::Test {
 protected:
  // How many samples it takes to restart, or 0 if it does not in a hundred.
  int samples_until_restart(ReplanRule& rule, const Speeds& speeds, double remaining_seconds, double gain) {
    for (int count = 1; count <= 100; ++count) {
      const auto plan = [&](const Speeds& /*speeds*/) {
        ++searches;
        return gain;
      };
      if (rule.judge({speeds, 4, remaining_seconds}, plan) > 0) return count;
    }
    return 0;
  }

  int searches = 0;
};

TEST_F(Rule, RestartsOnlyForALastingChangeThatRepaysIt) {
  struct Row {
    Speeds speeds;
    double remaining_seconds, gain;
    int recent_replans, samples, searches;
  };
  const Row rows[] = {
      {{1, 0.5}, 1000, 0.3, 0, 3, 1},   {{1, 0.5}, 1000, 0.3, 3, 20, 1},  // a rank that keeps changing
      {{1, 0.9}, 1000, 0.3, 0, 0, 0},                                     // noise
      {{0.5, 0.5}, 1000, 0.3, 0, 0, 0},                                   // all alike
      {{1, 0.5}, 60, 0.3, 0, 0, 1},                                       // too little is left for this gain
      {{1, 0.5}, 15, 0.3, 0, 0, 0},                                       // or for any
      {{1, 0.5}, 1e9, 0.05, 0, 0, 1},                                     // no plan is clearly better
  };
  for (const Row& row : rows) {
    ReplanRule rule({1, 1}, 10, row.recent_replans);
    searches = 0;
    EXPECT_EQ(samples_until_restart(rule, row.speeds, row.remaining_seconds, row.gain), row.samples)
        << &row - rows;
    EXPECT_EQ(searches, row.searches) << &row - rows;
    EXPECT_FALSE(rule.is_waiting());
  }
}

TEST_F(Rule, PlansForTheMeanOfSpeedsThatWaver) {
  ReplanRule rule({1, 1}, 10, 0);
  const auto slowest = [](const Speeds& speeds) { return speeds.back(); };
  EXPECT_EQ(rule.judge({{1, 0.55}, 4, 1000}, slowest), 0);
  EXPECT_EQ(rule.judge({{1, 0.43}, 4, 1000}, slowest), 0);
  EXPECT_DOUBLE_EQ(rule.judge({{1, 0.52}, 4, 1000}, slowest), 0.5);
}

TEST_F(Rule, ForgetsAChangeThatPassesAndFollowsARecovery) {
  ReplanRule rule({1, 0.5}, 10, 0);
  for (int sample = 0; sample < 30; ++sample)
    EXPECT_EQ(rule.judge({{1, sample % 3 == 2 ? 0.5 : 1}, 4, 1000}, [](const Speeds&) { return 0.3; }), 0);
  for (int sample = 0; sample < 30; ++sample)
    EXPECT_EQ(rule.judge({{1, sample % 2 == 0 ? 1 : 0.25}, 4, 1000}, [](const Speeds&) { return 0.3; }), 0)
        << "it never settles";
  EXPECT_EQ(samples_until_restart(rule, {1, 1}, 1000, 0.25), 3);
}

}  // namespace
}  // namespace strata::planner
