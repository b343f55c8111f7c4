// Power fails, or the disk does, at every single file operation.

#include <atomic>

#include "checkpoint/folder.h"
#include "tests/checkpoint/cluster.h"

namespace strata::checkpoint {
namespace {

struct Case {
  std::string name;
  std::vector<int> hosts;
  bool separate = false;
  ByLevel<bool> levels;
};

class EveryOperation : public testing::TestWithParam<Case> {
 protected:
  static Cluster make_cluster() {
    Cluster cluster(GetParam().hosts, GetParam().separate);
    cluster.options.levels = GetParam().levels;
    return cluster;
  }
};

TEST_P(EveryOperation, ACrashLeavesTheOldCheckpointOrTheNew) {
  const Cluster cluster = make_cluster();
  std::mutex mutex;
  std::mt19937 random(1);
  std::atomic<int64_t> reported = 0;
  std::vector<std::tuple<Cluster, int64_t, std::string>> crashes;
  for (int host = 0; host < std::ssize(cluster.disks); ++host) {
    cluster.disk(host).before_change = [&](std::string_view operation, const std::filesystem::path& path) {
      const std::lock_guard lock(mutex);
      for (const double survival : {0.0, 0.5, 1.0}) {
        crashes.emplace_back(cluster.crash(survival, random), reported,
                             fmt::format("{} {}, survival {}", operation, path.string(), survival));
      }
    };
  }
  ASSERT_EQ(cluster.save({1, 2, 3}, [&](int64_t step) { reported = step; }), "");
  crashes.emplace_back(cluster.crash(0, random), 3, "the end");

  ASSERT_GT(crashes.size(), 150U);
  for (const auto& [after, old, where] : crashes) {
    const Cluster::Resumed resumed = after.resume();
    ASSERT_EQ(resumed.refusal + resumed.notices, "") << where;
    // The report of a step may lag behind the start of the next.
    ASSERT_TRUE(resumed.step >= old && resumed.step <= old + 2) << resumed.step << " at " << where;
    // Whatever has a checkpoint's name in the run folder is one, and tidying has lost nothing.
    Cluster again = after.crash(0, random);
    ASSERT_EQ(again.resume().step, resumed.step) << where;
    for (const std::filesystem::path& path : checkpoints_at(again.disk(), "/run")) {
      Reader reader(again.disk(), path);
      for (const StoredFile& file : reader.manifest().files)
        ASSERT_EQ(again.disk().open(path / file.name)->size(), reader.bytes_of(file)) << where;
    }
  }
}

TEST_P(EveryOperation, AFullDiskIsNamedAndLeavesTheOldCheckpoint) {
  const Cluster healthy = make_cluster();
  ASSERT_EQ(healthy.save({1, 2}), "");
  std::mt19937 random(1);
  int failures = 0;
  for (int victim = 0;; ++victim) {
    const Cluster cluster = healthy.crash(1, random);
    std::atomic<int> count = 0;
    std::string path_hit;
    for (int host = 0; host < std::ssize(cluster.disks); ++host) {
      cluster.disk(host).before_change = [&](std::string_view operation, const std::filesystem::path& path) {
        if (operation == "remove" || count++ != victim) return;
        path_hit = path;
        throw Error("{}: No space left on device.", path_hit);
      };
    }
    int64_t reported = 2;
    const std::string error = cluster.save({3}, [&](int64_t step) { reported = step; });
    if (count <= victim) break;
    EXPECT_TRUE(reported == 3 || mentions(error, {path_hit, "No space"})) << error;
    failures += reported == 2 ? 1 : 0;
    const Cluster::Resumed resumed = cluster.crash(0, random).resume();
    ASSERT_EQ(resumed.refusal + resumed.notices, "") << path_hit;
    ASSERT_GE(resumed.step, reported) << path_hit;
  }
  EXPECT_GT(failures, 15);
}

INSTANTIATE_TEST_SUITE_P(Checkpoint, EveryOperation,
                         testing::Values(Case{"RunFolder", {0, 1}, false, kRun},
                                         Case{"SharedMemory", {0, 1}, true, kMemory},
                                         Case{"LocalWithPartner", {0, 1}, true, kLocal},
                                         Case{"AllLevels", {0}, false, kAll}),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace strata::checkpoint
