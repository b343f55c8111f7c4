// A job among what starts and ends it: a terminal, mpirun and Slurm.

#include <fcntl.h>

#include <csignal>
#include <thread>

#include "engine/folder/events.h"
#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

class Started : public Command {
 protected:
  // `strata` and the mocks are on the path.
  Process::Options shell(const std::string& line) const {
    const std::string path =
        fmt::format("PATH={}:{}:{}", at("bin").string(), STRATA_PROGRAMS, std::getenv("PATH"));
    return command({"/bin/bash", "-c", line}, {path, "OMPI_MCA_btl=self,vader"});
  }

  void mock(const std::string& name, const std::string& code) const {
    fs::permissions(folder.write("bin/" + name, "#!/bin/sh\n" + code), fs::perms::owner_all);
  }

  // Waits until the job has taken some more steps. False if it ends first.
  bool trains(const Process& process) const {
    for (const int64_t before = log.last_step(); !process.has_ended(); ::usleep(5000)) {
      if (log.last_step() > before + 20) return true;
    }
    return false;
  }

  void expect_saved_stop() const {
    const RunEvent last = log.read().back();
    EXPECT_EQ(last.kind, "stop");
    EXPECT_TRUE(fs::exists(folder.path() / fmt::format("run/checkpoints/step-{:08}", log.last_step())));
  }

  EventLog log{at("run")};
};

class HangUp : public Started, public testing::WithParamInterface<const char*> {};

// The job leads a session on a terminal of its own, so the kernel sends the signal, and later writes fail.
TEST_P(HangUp, OfTheTerminalSavesAndStops) {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
  ASSERT_TRUE(::grantpt(terminal) == 0 && ::unlockpt(terminal) == 0);
  Process job(shell(fmt::format(
      "exec setsid --ctty env --default-signal=HUP strata {} job.yaml train.steps=1e9 <>{} >&0 2>&0",
      GetParam(), ::ptsname(terminal))));
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      for (char text[4096]; !stop.stop_requested(); ::usleep(1000))
        std::ignore = ::read(terminal, text, sizeof text);
    });
    ASSERT_TRUE(trains(job));
  }
  ::close(terminal);
  EXPECT_EQ(job.wait().status, 75);
  expect_saved_stop();
}

TEST_P(HangUp, UnderNohupChangesNothing) {
  Process job(shell(fmt::format("exec nohup strata {} job.yaml train.steps=1e9", GetParam())));
  ASSERT_TRUE(trains(job)) << job.wait().err;
  ::kill(job.id(), SIGHUP);
  ::usleep(300'000);
  ASSERT_TRUE(trains(job));
  ::kill(job.id(), SIGTERM);
  EXPECT_EQ(job.wait().status, 75);
  expect_saved_stop();
}

INSTANTIATE_TEST_SUITE_P(Started, HangUp, testing::Values("train", "launch -n 2"));

// What Open MPI 5 and MPICH tell a rank. The library understands neither here, and so starts alone.
TEST_F(Started, ALauncherOfAnotherMpiIsRefused) {
  for (const char* variables : {"OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=0", "PMI_SIZE=3 PMI_RANK=0"}) {
    EXPECT_TRUE(exits(Process(shell(fmt::format("{} strata train job.yaml", variables))).wait(), 2,
                      {"3 ranks", "mpirun"}));
  }
  // The first starts the ranks, and the second, as MPICH's, does not know Open MPI's options.
  for (const char* code : {"while [ \"$2\" != train ]; do shift; done; OMPI_COMM_WORLD_SIZE=2 exec \"$@\"",
                           "echo unrecognized argument oversubscribe >&2; exit 255"}) {
    mock("mpirun", code);
    EXPECT_TRUE(exits(Process(shell("strata launch -n 2 job.yaml")).wait(), 2, {"mpirun", "Open MPI"}));
  }
  EXPECT_FALSE(fs::exists(at("run")));
}

// Its words, and its line break.
TEST_F(Started, ARankThatOpenMpi5SeesKilledIsNamed) {
  mock("mpirun",
       "case $* in *train*) ;; *) exit 0 ;; esac\n"
       "[ -e failed ] && exit 0\ntouch failed\n"
       "printf 'prterun noticed that process rank 1 with PID 14630 on node vm exited on\\nsignal 9 "
       "(Killed).\\n' >&2\n"
       "exit 137");
  const Outcome outcome = Process(shell("strata launch -n 2 job.yaml")).wait();
  EXPECT_TRUE(mentions(outcome.err.substr(outcome.err.find("restart")), {"Rank 1", "signal 9"}));
}

TEST_F(Started, BindingByOpenMpi5IsNoticed) {
  cpu_set_t allowed;
  ASSERT_EQ(::sched_getaffinity(0, sizeof allowed, &allowed), 0);
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "One CPU is all that there is.";
  const Outcome outcome =
      Process(
          shell(fmt::format("PRTE_LAUNCHED=1 taskset -c {} strata train job.yaml; exit", ::sched_getcpu())))
          .wait();
  EXPECT_TRUE(mentions(outcome.out + outcome.err, {"--bind-to none"}));
}

// A rank whose last slot trains nothing of its own has its results before its compute is over.
TEST_F(Started, RoundRobinWithAdaptersTrainsOnFourEmulatedGpus) {
  if (!fs::exists(fs::path(STRATA_PROGRAMS) / "../lib/strata/libstrata_cuda_emulated.so"))
    GTEST_SKIP() << "The emulator is not built.";
  succeed({"train", "job.yaml", "output=base", "train.steps=1", "model.config.num_hidden_layers=4"});
  folder.write("tune.yaml",
               "model: {from: base/model, tokenizer: bytes, lora: {rank: 2}}\ndata: {train: rows.jsonl, "
               "sequence_length: 32}\n"
               "train: {steps: 3, global_batch: 12, micro_batch: 1, precision: fp32}\noptimizer: {lr: "
               "1e-2}\nthreads: 1\n");
  succeed({"train", "tune.yaml", "output=alone", "device=cpu"});
  const Outcome outcome =
      Process(shell("strata launch -n 4 --max-restarts 0 tune.yaml output=run device=cuda-emulated "
                    "parallel.schedule=round-robin parallel.wave=3"))
          .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_NEAR(column("run/metrics.jsonl", "loss").at(2), column("alone/metrics.jsonl", "loss").at(2), 1e-4);
}

TEST_F(Started, TheDemoBuildsThePlugIns) {
  for (const char* name : {"scripts/demo", "scripts/build"})
    fs::permissions(folder.write(name, contents_of(name)), fs::perms::owner_all);
  folder.write("scripts/common.sh", "prepare_release() { :; }\nbuild() { echo \"$@\" >>built; }\n");
  fs::permissions(folder.write("build/release/bin/strata", "#!/bin/sh\n"), fs::perms::owner_all);
  ASSERT_EQ(Process(shell("scripts/demo")).wait().status, 0);
  EXPECT_TRUE(mentions(contents("built"), {"strata_plugins"}));
}

// scripts/check-slurm does the same under a real Slurm.
class SlurmExample : public Started {
 protected:
  SlurmExample() {
    mock("srun",
         "echo $$ >rank; while [ \"$1\" != strata ]; do shift; done; echo \"$@\" >command; exec \"$@\"");
    mock("scontrol", "echo \"$@\" >>requeued");
    mock("squeue", "echo RUNNING None");
  }

  // Whether one allocation, in which `disturb` is called, ends with a requeue.
  bool requeues(const std::string& keys, const std::function<void(pid_t script, pid_t rank)>& disturb = {}) {
    folder.write("requeued", "");
    Process script(shell(
        fmt::format("SLURM_JOB_ID=42 SLURM_CPUS_PER_TASK=1 SLURM_NTASKS_PER_NODE=1 exec bash {} job.yaml {}",
                    fs::absolute("examples/slurm.sh").string(), keys)));
    if (disturb && trains(script)) disturb(script.id(), std::stoi(contents("rank")));
    status = script.wait().status;
    return contents("requeued") == "requeue 42\n";
  }

  const std::string endless = "train.steps=1e9 checkpoint.every=10";
  int status = 0;
};

TEST_F(SlurmExample, RequeuesAfterTimeLimitsAndPreemption) {
  EXPECT_TRUE(requeues(endless, [](pid_t script, pid_t /*rank*/) { ::kill(script, SIGUSR1); }));
  EXPECT_TRUE(requeues(endless, [](pid_t /*script*/, pid_t rank) { ::kill(rank, SIGTERM); }));
  EXPECT_TRUE(requeues(endless + " train.time_limit=1s"));
  expect_saved_stop();
}

TEST_F(SlurmExample, RequeuesAfterADeadRankButNotForEver) {
  for (const bool expected : {true, true, false})
    EXPECT_EQ(requeues(endless, [](pid_t /*script*/, pid_t rank) { ::kill(rank, SIGKILL); }), expected);
}

TEST_F(SlurmExample, EndsWhenTheRunOrTheUserDoes) {
  EXPECT_FALSE(requeues("output=short"));
  EXPECT_EQ(status, 0);
  EXPECT_EQ(contents("command"), "strata train job.yaml output=short\n");
  EXPECT_FALSE(requeues("no.key=1"));
  EXPECT_FALSE(requeues(endless + " train.stop_after=2"));
  EXPECT_FALSE(requeues(endless, [&](pid_t /*script*/, pid_t /*rank*/) { folder.write("run/STOP", ""); }));
  EXPECT_EQ(status, 75);
  mock("squeue", "echo COMPLETING None");  // after scancel
  EXPECT_FALSE(requeues(endless, [](pid_t /*script*/, pid_t rank) { ::kill(rank, SIGTERM); }));
}

}  // namespace
}  // namespace strata
