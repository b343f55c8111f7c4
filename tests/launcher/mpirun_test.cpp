// The command under mpirun.

#include <sched.h>
#include <unistd.h>

#include <set>

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

int count_in(std::string_view text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

const Words kMpirun = {STRATA_MPIRUN, "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"};
const Words kTrain = {"train", "job.yaml", "train.global_batch=4"};

class Mpirun : public Command {
 protected:
  static Words ranks(int count, const Words& arguments) {
    return Words{"-np", std::to_string(count), kStrata} + arguments;
  }

  Outcome mpirun(const Words& words) const {
    return Process(command(kMpirun + Words{"--bind-to", "none"} + words, {kPath})).wait();
  }

  // Into the folder's bin and lib. Gives the library's copy.
  fs::path copy_build() const {
    const fs::path library = fs::canonical(fs::path(STRATA_PROGRAMS) / "../lib/libstrata.so");
    for (const char* name : {"bin", "lib"}) fs::create_directory(folder.path() / name);
    fs::copy(kStrata, at("bin"));
    fs::copy(library, at("lib"));
    return folder.path() / "lib" / library.filename();
  }

  // The second rank runs this shell code first.
  Outcome with_odd_rank(const std::string& code, const Words& arguments,
                        const std::string& program = kStrata) const {
    return mpirun(ranks(1, arguments) +
                  Words{":", "-np", "1", "/bin/sh", "-c", code + "; exec \"$@\"", "sh", program} + arguments);
  }

  testing::AssertionResult ends_once(const Outcome& outcome, int status, Phrases parts) const {
    if (count_in(outcome.err, "error: ") != 1) return testing::AssertionFailure() << outcome.err;
    return exits(outcome, status, parts);
  }

  void expect_as_one_process(const fs::path& run) const {
    succeed(kTrain + Words{"output=alone"});
    for (const auto& [field, tolerance] : {std::pair("loss", 1e-5), {"grad_norm", 1e-4}, {"tokens", 0}}) {
      const std::vector<double> expected = column("alone/metrics.jsonl", field),
                                actual = column(run / "metrics.jsonl", field);
      ASSERT_EQ(actual.size(), 4);
      for (size_t step = 0; step < actual.size(); ++step)
        EXPECT_NEAR(actual[step], expected.at(step), tolerance * expected[step]) << field;
    }
  }
};

TEST_F(Mpirun, TrainsTracesAndSpeaksWithOneVoice) {
  const Outcome outcome =
      mpirun(ranks(4, kTrain + Words{"parallel.pipeline=2", "parallel.zero=3", "threads=auto", "--trace"}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"4 ranks: data 2 x tensor 1 x pipeline 2", "ZeRO-3"}));
  EXPECT_EQ(count_in(outcome.out, "step 4/4"), 1);
  expect_as_one_process("run");

  const Json trace = Json::parse(contents("run/trace.json"), "trace.json");
  std::set<std::pair<int64_t, std::string>> rows, kinds;
  for (const Json& event : *trace.find("traceEvents")->array()) {
    const int64_t rank = *event.find("pid")->integer();
    if (*event.find("name")->string() == "thread_name")
      rows.emplace(rank, *event.find("args")->find("name")->string());
    if (event.find("dur") != nullptr && std::stod(event.find("dur")->dump()) > 0)
      kinds.emplace(rank, *event.find("cat")->string());
  }
  for (int64_t rank = 0; rank < 4; ++rank) {
    for (const char* stream : {"compute", "communication", "exchange"})
      EXPECT_TRUE(rows.contains({rank, stream})) << rank << stream;
    for (const char* kind : {"update", "gather", "exchange"})
      EXPECT_TRUE(kinds.contains({rank, kind})) << rank << kind;
  }

  ASSERT_EQ(mpirun(ranks(4, {"train", "run/job.yaml", "output=again"})).status, 0);
  EXPECT_EQ(contents("again/model/model.safetensors"), contents("run/model/model.safetensors"));
  const Outcome scored =
      mpirun(ranks(2, {"eval", "job.yaml", "model.from=run/model", "parallel.tensor=2", "--json"}));
  EXPECT_NEAR(*Json::parse(scored.out, "eval").find("loss")->real(), column("run/eval.jsonl", "loss").back(),
              1e-5);
}

TEST_F(Mpirun, TrainsAndScoresInRoundRobinOrder) {
  const Words robin = {"parallel.schedule=round-robin"};
  const Outcome outcome = mpirun(ranks(2, kTrain + robin));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"2 ranks: round-robin", "shared by all ranks"}));
  expect_as_one_process("run");
  ASSERT_EQ(mpirun(ranks(2, {"train", "run/job.yaml", "output=again"})).status, 0);
  EXPECT_EQ(contents("again/model/model.safetensors"), contents("run/model/model.safetensors"));

  const Outcome scored =
      mpirun(ranks(3, Words{"eval", "job.yaml", "model.from=run/model", "--json"} + robin));
  EXPECT_NEAR(*Json::parse(scored.out, "eval").find("loss")->real(), column("run/eval.jsonl", "loss").back(),
              1e-5);
  EXPECT_TRUE(ends_once(mpirun(ranks(2, kTrain + robin + Words{"output=other", "offload.parameters=nvme"})),
                        2, {"offload.parameters is nvme", "all ranks share"}));
}

TEST_F(Mpirun, RunsTheDocumentedExample) {
  const Outcome outcome = mpirun(ranks(4, {"train", fs::absolute("configs/parallel.yaml"), "output=run"}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out.find_first_of("\r\x1b"), std::string::npos);
  const std::vector<double> held_out = column("run/eval.jsonl", "loss");
  EXPECT_LT(held_out.back(), held_out.front() - 1);
}

TEST_F(Mpirun, WorksForAUserWhoIsNotRoot) {
  fs::permissions(folder.path(), fs::perms::all);
  copy_build();
  const Words as_user = ::geteuid() == 0
                            ? Words{"/usr/bin/setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"}
                            : Words{};
  Words words = as_user + kMpirun + Words{"-np", "2", "bin/strata"} + kTrain;
  std::erase(words, "--allow-run-as-root");
  EXPECT_TRUE(exits(Process(command(words, {kPath})).wait(), 0));
}

TEST_F(Mpirun, NamesTheFixForItsBinding) {
  cpu_set_t cpus;
  if (::sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < 2) GTEST_SKIP() << "one CPU";
  const Words automatic = kTrain + Words{"threads=auto"};
  const Outcome bound =
      Process(command(kMpirun + Words{"--bind-to", "hwthread"} + ranks(1, automatic), {kPath})).wait();
  EXPECT_TRUE(mentions(bound.err, {"to 1 of", "--bind-to none"}));
  EXPECT_TRUE(mentions(bound.out, {"1 thread,"}));
  EXPECT_EQ(count_in(mpirun(ranks(1, automatic + Words{"output=free"})).err, "--bind-to"), 0);
}

TEST_F(Mpirun, RefusesBadInputOnce) {
  EXPECT_TRUE(ends_once(mpirun(ranks(3, kTrain + Words{"parallel.tensor=2"})), 2,
                        {"parallel.tensor is 2", "3 ranks"}));
  EXPECT_TRUE(ends_once(mpirun(ranks(3, {"train", "job.yaml"})), 2,
                        {"job.yaml:9: train.global_batch", "multiple of 3"}));
  EXPECT_TRUE(ends_once(mpirun(ranks(3, kTrain + Words{"optimizer.lrr=1"})), 2, {"optimizer.lr?"}));
  EXPECT_TRUE(ends_once(mpirun(ranks(3, {"trian"})), 2, {"train?"}));
  EXPECT_TRUE(ends_once(mpirun(ranks(2, {"generate", "model", "--prompt", "a"})), 2, {"one process"}));
  // Each rank alone would fit.
  EXPECT_TRUE(ends_once(mpirun(ranks(3, kTrain + Words{"memory.host=200MiB"})), 2,
                        {"does not fit", "all ranks of that host"}));
  EXPECT_FALSE(fs::exists(at("run")));
}

TEST_F(Mpirun, RecordsOnlyTheBudgetsThatAllRanksHave) {
  ASSERT_EQ(with_odd_rank("set -- \"$@\" memory.device=2GiB threads=2",
                          kTrain + Words{"memory.device=1GiB", "memory.host=3GiB"})
                .status,
            0);
  const std::string resolved = contents("run/job.yaml");
  EXPECT_TRUE(mentions(resolved, {"memory:\n  host: 3GiB"}));
  EXPECT_EQ(count_in(resolved, "threads:"), 0);
}

TEST_F(Mpirun, RefusesRanksThatDisagree) {
  EXPECT_TRUE(ends_once(with_odd_rank("set -- \"$@\" optimizer.lr=1", kTrain), 2,
                        {"disagree on the job", "rank 1 on ", "optimizer.lr: 1"}));
  EXPECT_TRUE(ends_once(with_odd_rank("cd /", kTrain), 2, {"rank 1 on ", "job.yaml"}));

  File::append_to(copy_build()).write("another build");
  EXPECT_TRUE(
      ends_once(with_odd_rank("true", kTrain, "bin/strata"), 2, {"disagree on the build", "rank 1 on "}));
  EXPECT_FALSE(fs::exists(at("run")));
}

TEST_F(Mpirun, AnErrorOnOneRankEndsAllWithItsMessage) {
  // Only the first rank writes files. It finds the limit in the export, while the other waits for its
  // requests.
  const Words limited = {"-np", "2", "/bin/sh", "-c", "ulimit -f 16384; exec \"$@\"", "sh", kStrata};
  const Outcome outcome =
      mpirun(limited + kTrain + Words{"parallel.zero=3", "model.config.hidden_size=1024", "train.steps=1"});
  EXPECT_TRUE(
      ends_once(outcome, 1, {"error: rank 0 on ", "in the export", "model.safetensors", "too large"}));

  const Outcome starved =
      with_odd_rank("ulimit -v 1500000", kTrain + Words{"output=second", "model.config.vocab_size=7000000"});
  EXPECT_TRUE(ends_once(starved, 1, {"error: rank 1 on ", "Cannot allocate", "`ulimit -v` allows"}));
}

TEST_F(Mpirun, AFrozenRankEndsTheJob) {
  const Words forever = kTrain + Words{"train.steps=1e9", "recovery.timeout=5s"};
  const Outcome outcome =
      with_odd_rank("(until [ -s run/metrics.jsonl ]; do sleep 0.1; done; kill -STOP $$) & true", forever);
  EXPECT_TRUE(exits(outcome, 1,
                    {"No progress for 5 s", "): rank 1 on ", "stopped answering", "rank 0: in step ",
                     "waiting for rank 1 in ", "rank 1: last in "}));
  // mpirun wakes the frozen rank in order to end it, and it must not blame the other then.
  EXPECT_EQ(count_in(outcome.err, "error: "), 1) << outcome.err;
}

// Among ten ranks, rank 5 is no neighbour of the first.
TEST_F(Mpirun, AFrozenRankFarFromTheFirstIsNamed) {
  const Words forever = kTrain + Words{"train.steps=1e9", "train.global_batch=10", "recovery.timeout=5s"};
  const std::string freeze =
      "(until [ -s run/metrics.jsonl ]; do sleep 0.1; done; sleep 1; kill -STOP $$) & exec \"$@\"";
  const Outcome outcome =
      mpirun(ranks(5, forever) + Words{":", "-np", "1", "/bin/sh", "-c", freeze, "sh", kStrata} + forever +
             Words{":"} + ranks(4, forever));
  EXPECT_TRUE(ends_once(outcome, 1, {"): rank 5 on ", "stopped answering.", "rank 5: last in step "}));
}

class TwoHosts : public Mpirun {
 protected:
  Outcome on_two_hosts(const Words& arguments, const std::string& local = "") const {
    Process::Options launched = command(
        Words{"/bin/bash", fs::absolute("tests/launcher/on_two_hosts")} + ranks(4, arguments), {kPath});
    if (!local.empty()) launched.variables.push_back("LOCAL=" + (folder.path() / local).string());
    return Process(launched).wait();
  }
};

TEST_F(TwoHosts, TrainOverTcpAndMustShareDataAndFolder) {
  const Outcome outcome = on_two_hosts(kTrain + Words{"parallel.zero=3", "parallel.shard_group=2"});
  if (outcome.status == 77) GTEST_SKIP() << "network namespaces are not allowed here";
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  expect_as_one_process("run");
  // Each of four steps sends every fp32 gradient once each way.
  const int64_t parameters = 2 * 257 * 16 + 4 * 16 * 16 + 3 * 16 * 32;
  EXPECT_GT(std::stoll(outcome.out.substr(outcome.out.rfind("cable: ") + 7)), 4 * 2 * 4 * parameters);

  EXPECT_TRUE(ends_once(on_two_hosts(kTrain + Words{"output=robin", "parallel.schedule=round-robin"}), 2,
                        {"share their host's memory", "rank 0 on left and rank 2 on right"}));

  folder.write("local/rows.jsonl", contents("rows.jsonl"));
  folder.write("local.right/rows.jsonl", "{\"text\": \"other\"}\n");
  EXPECT_TRUE(ends_once(on_two_hosts(kTrain + Words{"output=local/run"}, "local"), 2,
                        {"rank 2 on right does not see", "rank 0 on left"}));
  EXPECT_TRUE(ends_once(on_two_hosts(kTrain + Words{"output=next", "data.train=local/rows.jsonl"}, "local"),
                        2, {"disagree on data.train", "rank 2 on right"}));
}

TEST_F(TwoHosts, SurviveTheLossOfOnesDisk) {
  for (const char* name : {"local", "local.right"}) fs::create_directory(folder.path() / name);
  // A file in the way of step 3 ends the job as a crash would, with step 2 on the local disks only.
  folder.write("run/checkpoints", "");
  folder.write("run/run.json", R"({"format": 1, "finished": false, "job": {}})");
  const Words train =
      kTrain + Words{"parallel.zero=3", "checkpoint.local_path=local", "checkpoint.local_every=2"};
  const Outcome first = on_two_hosts(train + Words{"checkpoint.every=3"}, "local");
  if (first.status == 77) GTEST_SKIP() << "network namespaces are not allowed here";
  ASSERT_TRUE(ends_once(first, 1, {"step 3 could not be saved"}));
  fs::remove(at("run/checkpoints"));
  fs::remove_all(at("local"));
  fs::create_directory(at("local"));

  const Outcome second = on_two_hosts(train, "local");
  ASSERT_EQ(second.status, 0) << second.err;
  EXPECT_TRUE(mentions(second.out, {"resumed", "from the local disk"}));
  expect_as_one_process("run");
}

}  // namespace
}  // namespace strata
