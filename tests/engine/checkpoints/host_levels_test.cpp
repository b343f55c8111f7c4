// Resuming from the hosts' levels, when things around them have changed.

#include <fmt/format.h>
#include <sys/resource.h>

#include "core/access_error.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

class HostLevels : public Resuming {
 protected:
  HostLevels() { set("data.eval: auto"); }

  std::string on_disk(const char* name) const {
    return fmt::format("checkpoint: {{local_path: '{}', local_every: 1}}", at(name).string());
  }

  // A save may be under way at a death, so this is the step before, or the one before that.
  int64_t newest(const fs::path& name) { return list_checkpoints(at(name), environment()).back().step; }
};

TEST_F(HostLevels, ALastStepThatOnlyTheyHaveReachesTheRunFolder) {
  set("optimizer.schedule: constant");
  die_after(6, "run", "checkpoint.memory_every: 1");
  const std::string ends = fmt::format("checkpoint.memory_every: 1, train.steps: {}", newest("run"));
  EXPECT_TRUE(start("run", ends).steps.empty());
  start("straight", ends);
  expect_same_run("run", "straight");
}

TEST_F(HostLevels, DoNotPutOffTheRunFoldersSaveForEver) {
  for (const int64_t last : {3, 8}) die_after(last, "run", "checkpoint: {memory_every: 1, every: 1h}");
  EXPECT_EQ(files.list(at("run/checkpoints")).size(), 1U);
}

TEST_F(HostLevels, AreIgnoredOnceTheRunHasGoneOnWithoutThem) {
  die_after(8, "run", "checkpoint: {memory_every: 1, every: 0}");
  fs::rename(at("shm"), at("another host"));
  start("run", "train.stop_after: 2");
  fs::rename(at("another host"), at("shm"));
  EXPECT_EQ(newest("run"), 2);
  EXPECT_EQ(start("run", "checkpoint.memory_every: 1").steps.front().step, 3);
}

TEST_F(HostLevels, AreFoundWithoutTheirKeyOrWithAnother) {
  for (const std::string& keys : {std::string(), on_disk("other")}) {
    fs::remove_all(at("run"));
    die_after(6, "run", on_disk("nvme"));
    const ListedCheckpoint last = list_checkpoints(at("run"), environment()).back();
    EXPECT_EQ(start("run", keys).steps.front().step, last.step + 1);
    EXPECT_FALSE(fs::exists(last.path));
  }
}

TEST_F(HostLevels, FollowARenamedRunAndOutliveOtherJobs) {
  const std::string keys = "checkpoint.memory_every: 1";
  die_after(6, "runs/first", keys);
  const int64_t step = newest("runs/first");
  fs::rename(at("runs/first"), at("runs/renamed"));
  start("other", keys + ", train.steps: 1");
  fs::rename(at("runs"), at("unmounted"));
  start("third", keys + ", train.steps: 1");
  fs::rename(at("unmounted"), at("runs"));
  EXPECT_EQ(start("runs/renamed", keys).steps.front().step, step + 1);
}

TEST_F(HostLevels, CountWhenTheRunsOwnFolderIsNamed) {
  die_after(7, "run", "checkpoint: {memory_every: 1, every: 4}");
  const int64_t step = newest("run");
  ASSERT_GT(step, 4);
  EXPECT_EQ(start("run", fmt::format("checkpoint.resume: '{}'", at("run").string())).steps.front().step,
            step + 1);
}

TEST_F(HostLevels, AFileThatCannotBeOpenedIsNotTakenForDamage) {
  start("run", "checkpoint.every: 2, train.stop_after: 4");
  for (const char* name : {"manifest.pb", "rank-00000.bin"}) {
    files.before_open = [&](const fs::path& path) {
      if (path == saved("run", 4) / name) throw AccessError("{}: Too many open files.", path.string());
    };
    EXPECT_THROW(start("run"), Error) << name;
    EXPECT_TRUE(fs::exists(saved("run", 4)));
  }

  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit none = {0, limit.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  EXPECT_THROW(File::open(at("run/run.json")), AccessError);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

TEST_F(HostLevels, ALaterRecordIsRefusedAndAHalfReplacedModelIsKept) {
  set("optimizer.schedule: constant");
  start("run", "train.steps: 2");
  fs::rename(at("run/model"), at("run/model.replaced"));
  start("run", "train.stop_after: 3");
  EXPECT_TRUE(fs::exists(at("run/model/model.safetensors")));

  Json record = Json::read(at("run/run.json"));
  record.set("format", 3);
  write_file_atomically(at("run/run.json"), record.dump());
  EXPECT_TRUE(refused([&] { start("run"); }, {"did not write its run.json"}));
}

}  // namespace
}  // namespace strata
