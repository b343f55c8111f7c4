// Real ranks under `strata launch`, with faults put into them.

#include <sys/file.h>
#include <sys/resource.h>

#include "launcher/launch/hosts.h"
#include "tests/launcher/launch_fixture.h"

namespace strata {
namespace {

TEST_F(Launched, RecoversFromAKilledRankAFullDiskAndAFrozenRank) {
  add_keys(
      {"checkpoint.memory_every=1", "checkpoint.resume=never", "recovery.timeout=5s", "parallel.zero=3"});
  start();
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  ::kill(rank(1), SIGKILL);
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  const rlimit full = {100, 100};
  ASSERT_EQ(::prlimit(rank(1), RLIMIT_FSIZE, &full, nullptr), 0);
  ASSERT_TRUE(trains(3)) << launch->wait().err;
  ::kill(rank(0), SIGSTOP);
  ASSERT_TRUE(trains(4)) << launch->wait().err;
  expect_same_bits();

  const std::vector<RunEvent> failures = events("failure");
  ASSERT_EQ(failures.size(), 3U);
  EXPECT_TRUE(mentions(failures[0].text("cause"), {"Rank 1 was ended by signal 9"}));
  EXPECT_TRUE(mentions(failures[1].text("cause"), {"could not be saved", "rank-00001.bin", "too large"}));
  EXPECT_TRUE(
      mentions(failures[2].text("cause"), {"): rank 0 on ", "stopped answering", "waiting for rank 0"}));
  EXPECT_TRUE(mentions(outcome.err, {"1 of 10: Rank 1", "2 of 10, in 1 s", "3 of 10, in 3 s"}));
  succeed({"report", "run"});
  EXPECT_TRUE(mentions(contents("run/report.html"), {"Rank 1 was ended by signal 9", "Time training"}));
}

TEST_F(Launched, GoesBackFromADivergedReplica) {
  succeed({"train", "job.yaml", "output=initial", "optimizer.lr=0"});
  add_keys({"recovery.compare_every=12", "checkpoint.keep=5", "parallel.zero=0"});
  start();
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  corrupt(1, 255, 7);
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  expect_same_bits();
  EXPECT_TRUE(mentions(events("failure").at(0).text("cause"), {"diverged", "rank 1 on ", "embed_tokens"}));
}

TEST_F(Launched, ComparesReplicasBeforeAStopAndDistrustsLaterCheckpoints) {
  succeed({"train", "job.yaml", "output=initial", "optimizer.lr=0"});
  add_keys({"checkpoint.keep=1", "parallel.zero=0"});
  start();
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  corrupt(0, 255, 7);
  folder.write("run/STOP", "");
  EXPECT_TRUE(mentions(launch->wait().err, {"diverged", "every checkpoint is later"}));
  start();
  EXPECT_TRUE(exits(launch->wait(), 2, {"after its replicas last agreed"}));
}

TEST_F(Launched, NamesTheRankOfANanAndDoesNotRestart) {
  succeed({"train", "job.yaml", "output=initial", "optimizer.lr=0"});
  add_keys({"optimizer.lr=0", "parallel.zero=0"});
  start();
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  corrupt(1, 'a', NAN);
  EXPECT_TRUE(exits(launch->wait(), 1,
                    {"'model.embed_tokens.weight' are not finite, on rank 1", "recovery.max_skipped_steps",
                     "not restarted"}));
  EXPECT_EQ(events("start").size(), 1U);
  EXPECT_EQ(events("skip").size(), 10U);
}

TEST_F(Launched, DoesNotRestartAJobWhoseFolderIsRemoved) {
  start();
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  fs::rename(at("run"), at("gone"));  // at one stroke, while the job makes files in it
  EXPECT_TRUE(exits(launch->wait(), 1, {"not restarted", "run folder is gone"}));
  EXPECT_FALSE(fs::exists(at("run")));  // a restart would have made it again
}

TEST_F(Launched, RetriesAFailedAllocationOnceAndBadInputNever) {
  const Words limited = {"/bin/sh", "-c", "ulimit -v 1500000; exec \"$@\"", "sh"};
  outcome = Process(with_keys(limited, {"launch", "-n", "2", "job.yaml", "model.config.vocab_size=7000000"}))
                .wait();
  EXPECT_TRUE(exits(outcome, 1, {"Cannot allocate", "restart   1 of 10", "twice in a row in start-up"}));

  outcome =
      Process(with_keys({}, {"launch", "-n", "2", "job.yaml", "data.train=$(touch made); `touch made`"}))
          .wait();
  EXPECT_TRUE(exits(outcome, 2, {"$(touch made); `touch made`"}));
  EXPECT_EQ(outcome.err.find("restart"), std::string::npos);
  EXPECT_FALSE(fs::exists(at("made")));
  EXPECT_TRUE(refuses({"launch", "-n", "2", "job.yaml", "optimizer.lrr=1"}, {"optimizer.lr?"}));
  EXPECT_TRUE(refuses({"launch", "-n", "0", "job.yaml"}, {"-n is '0'"}));
}

TEST_F(Launched, EndsAJobThatIsWhollyFrozenAndKeepsToItsLimitOfRestarts) {
  launch.emplace(
      with_keys({}, {"launch", "-n", "2", "--max-restarts", "0", "job.yaml", "recovery.timeout=3s"}));
  ASSERT_TRUE(trains(1)) << launch->wait().err;
  for (const int number : {0, 1}) ::kill(rank(number), SIGSTOP);
  EXPECT_TRUE(exits(launch->wait(), 1, {"the job has stopped answering", "--max-restarts"}));
  EXPECT_EQ(processes("").size(), 0U);
}

TEST_F(Launched, StopsOnASignalToItOrToAnyRank) {
  add_keys({"checkpoint.every=0"});
  size_t starts = 0;
  for (const auto& [target, signal, cause] : {std::tuple{-1, SIGTERM, "SIGUSR1 to rank"},
                                              {1, SIGTERM, "SIGTERM to rank 1"},
                                              {0, SIGINT, "SIGINT to rank 0"}}) {
    start();
    ASSERT_TRUE(trains(++starts)) << launch->wait().err;
    ::kill(target < 0 ? launch->id() : rank(target), signal);
    outcome = launch->wait();
    ASSERT_EQ(outcome.status, 75) << outcome.err;
    EXPECT_TRUE(mentions(outcome.out, {cause, fmt::format("step-{:08}", log.last_step())}));
  }
  start();
  ASSERT_TRUE(trains(++starts)) << launch->wait().err;
  for (const pid_t id : processes("")) ::kill(id, SIGTERM);  // as a scheduler does
  EXPECT_EQ(launch->wait().status, 75);
  start();
  ASSERT_TRUE(trains(++starts)) << launch->wait().err;
  expect_same_bits();
}

// The hosts are 10.0.0.1, where `strata launch` runs, and 10.0.0.2.
class LaunchedOnTwoHosts : public Launched {
 protected:
  // Unless it skips or fails the test, the job is then training.
  void start_on(std::string_view hosts, const std::string& ranks) {
    folder.write("hosts", hosts);
    launch.emplace(with_keys({"/bin/bash", fs::absolute("tests/launcher/on_two_hosts")},
                             {"launch", "-n", ranks, "--hostfile", "hosts", "job.yaml"}));
    if (trains(1)) return;
    outcome = launch->wait();
    if (outcome.status == 77) GTEST_SKIP() << "network namespaces are not allowed here";
    FAIL() << outcome.err;
  }
};

TEST_F(LaunchedOnTwoHosts, PutsASpareInThePlaceOfAHostThatKeepsFailing) {
  start_on("10.0.0.2 slots=2\n10.0.0.1 slots=2\n", "2");
  if (IsSkipped() || HasFatalFailure()) return;
  ::kill(rank(1), SIGKILL);
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  EXPECT_TRUE(events("drop").empty());
  ::kill(rank(0), SIGKILL);
  ASSERT_TRUE(trains(3)) << launch->wait().err;
  expect_same_bits();
  ASSERT_EQ(events("drop").size(), 1U);
  EXPECT_TRUE(mentions(events("drop")[0].text("cause"), {"10.0.0.2 has failed 2 times", "A spare takes"}));
}

TEST_F(LaunchedOnTwoHosts, WaitsForAnEarlierRankToLetGoOfTheRunAndBlamesNoHostForIt) {
  start_on("10.0.0.1 slots=1\n10.0.0.2 slots=1\n", "2");
  if (IsSkipped() || HasFatalFailure()) return;
  {
    const File lock = File::append_to(at("run/.lock"));
    ::kill(rank(0), SIGKILL);
    ASSERT_EQ(::flock(lock.descriptor(), LOCK_EX), 0);
    while (events("failure").size() < 3 && !launch->has_ended()) ::usleep(10'000);
  }
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  expect_same_bits();
  EXPECT_TRUE(mentions(events("failure").at(2).text("cause"), {"a running job is using"}));
  EXPECT_EQ(events("failure").at(2).number("rank", -1), -1);
  EXPECT_TRUE(events("drop").empty());
}

TEST_F(LaunchedOnTwoHosts, DropsASpareThatIsCutOffAndKeepsItsRanks) {
  add_keys({"recovery.timeout=5s"});
  start_on("10.0.0.1 slots=2\n10.0.0.2 slots=2\n", "2");
  if (IsSkipped() || HasFatalFailure()) return;
  folder.write("cut", "");
  while (!fs::exists(at("is-cut")) && !launch->has_ended()) ::usleep(10'000);
  ::kill(rank(1), SIGKILL);
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  expect_same_bits();
  ASSERT_EQ(events("drop").size(), 1U);
  EXPECT_TRUE(mentions(events("drop")[0].text("cause"), {"10.0.0.2", "reached", "was a spare"}));
}

TEST_F(LaunchedOnTwoHosts, TakesBackAHostThatAnswersAgain) {
  add_keys({"recovery.timeout=3s", "parallel.data=2", "parallel.zero=1"});
  folder.write("cut", "");
  start_on("10.0.0.1 slots=1\n10.0.0.2 slots=1\n", "2");
  if (IsSkipped() || HasFatalFailure()) return;
  folder.write("mend", "");
  ASSERT_TRUE(trains(2)) << launch->wait().err;
  folder.write("run/STOP", "");
  EXPECT_EQ(launch->wait().status, 75);
  EXPECT_EQ(events("return").at(0).text("host"), "10.0.0.2");
  const std::vector<RunEvent> starts = events("start");
  EXPECT_EQ(starts.at(0).number("ranks"), 1);
  EXPECT_EQ(starts.at(1).number("ranks"), 2);
  EXPECT_EQ(starts.at(1).number("step"), events("stop").at(0).number("step"));
  EXPECT_TRUE(mentions(starts.at(1).line.dump(), {R"("key":"parallel.zero","from":"0","to":"1")"}));
  EXPECT_TRUE(events("failure").empty());
}

// The parameter says whether the host's processes die too, or only its link.
class LaunchedOnAHostThatIsLost : public LaunchedOnTwoHosts, public testing::WithParamInterface<bool> {};

TEST_P(LaunchedOnAHostThatIsLost, GoesOnWithTheSurvivors) {
  add_keys({"recovery.timeout=5s", "parallel.data=4", "parallel.zero=3"});
  start_on("10.0.0.1 slots=2\n10.0.0.2 slots=2\n", "4");
  if (IsSkipped() || HasFatalFailure()) return;
  if (GetParam()) {
    const pid_t third = rank(2), fourth = rank(3);
    std::ifstream status(fmt::format("/proc/{}/stat", third));
    std::string word;
    pid_t daemon = 0;
    ASSERT_TRUE(status >> word >> word >> word >> daemon && daemon > 1);
    for (const pid_t id : {daemon, third, fourth}) ::kill(id, SIGKILL);
  }
  folder.write("cut", "");
  ASSERT_TRUE(trains(2)) << launch->wait().err;

  const Json difference = stop_and_compare("4");
  for (const Json& tensor : *difference.find("tensors")->array()) {
    if (*tensor.find("kind")->string() != "weights") continue;
    EXPECT_LT(std::stod(tensor.find("max_difference")->dump()), 1e-5) << tensor.dump();
  }
  EXPECT_TRUE(difference.find("progress")->array()->empty());
  EXPECT_EQ(events("start").back().number("ranks"), 2);
  EXPECT_EQ(events("drop").at(0).text("host"), "10.0.0.2");
}

INSTANTIATE_TEST_SUITE_P(DeadOrCutOff, LaunchedOnAHostThatIsLost, testing::Bool());

TEST(Hostfiles, AreReadAsPeopleWriteThem) {
  using Hosts = std::vector<launch::Host>;
  const Hosts expected = {{"a", 2}, {"b-1.lab", 2}};
  for (const char* text :
       {"a slots=2\nb-1.lab slots=2\n", "\xef\xbb\xbf# ours\r\n\r\n a\tSlots=2 max_slots=8\r\nb-1.lab # new",
        "a\na\nb-1.lab\nb-1.lab\n", "a\rb-1.lab"})
    EXPECT_EQ(launch::parse_hosts(text, "hosts", 4), expected) << text;
  EXPECT_EQ(launch::fill_hosts({{"a", 2}, {"b", 2}, {"spare", 2}}, 3), (Hosts{{"a", 2}, {"b", 1}}));
  for (const auto& [text, part] : {std::pair{"-oProxyCommand=x", "hosts:1: "},
                                   {"a\nb;c", "hosts:2: "},
                                   {"a slots=0", "slots=N"},
                                   {"a 4", "slots=N"},
                                   {"a slots=3", "3 slots"},
                                   {"", "0 slots"}})
    EXPECT_TRUE(refused([text = text] { launch::parse_hosts(text, "hosts", 4); }, {part})) << text;
}

}  // namespace
}  // namespace strata
