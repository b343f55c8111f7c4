#include <future>

#include "checkpoint/folder.h"
#include "checkpoint/search.h"
#include "tests/checkpoint/cluster.h"
#include "tests/checkpoint/manifest_bytes.h"
#include "tests/checkpoint/thread_ranks.h"

namespace strata::checkpoint {
namespace {

void flip_byte(FileSystem& disk, const fs::path& path, int64_t offset) {
  std::string bytes = disk.read_file(path, 1 << 30);
  bytes.at(offset) ^= 1;
  disk.write_file(path, bytes);
}

fs::path on_shelf(const Cluster& cluster, Level level, int64_t step) {
  return cluster.storage().shelves(level).at(0) / name_of_step(step);
}

TEST(Levels, AnyRanksLoadWhatOthersSavedOnARealDisk) {
  const TemporaryFolder folder;
  Cluster cluster({0, 0, 0});
  cluster.disks = {{std::shared_ptr<void>(), &real_file_system()}};
  cluster.root = folder.path();
  cluster.shape = {4099, 1801};  // more than a reader's buffers hold
  cluster.options.levels = kAll;
  ASSERT_EQ(cluster.save({1}), "");
  cluster.hosts = {0, 0};
  EXPECT_EQ(cluster.resume().step, 1);
  const auto alone = lone_rank(0);
  cluster.hosts = {0};
  remove_host_levels(cluster.storage(), *alone);
  EXPECT_FALSE(fs::exists(cluster.storage().home(Level::memory)));
  EXPECT_FALSE(fs::exists(cluster.storage().home(Level::local)));
  EXPECT_EQ(cluster.resume().step, 1);
}

// Rank r has written rows 4r to 4r + 3.
TEST(Indexes, AreReadOnlyWhereTheyAreNeededAndBelongToOneManifest) {
  constexpr int kRanks = 12;
  Cluster cluster(std::vector<int>(kRanks, 0));
  cluster.options.keep = 0;
  const SavedTensor tensor = {.name = "w", .kind = std::string(kWeights), .shape = {int64_t{4} * kRanks, 1}};
  on_threads(kRanks, [&](RankGroup& ranks) {
    Share share;
    share.add_extent(
        tensor,
        {.box = {{int64_t{4} * ranks.rank(), 4}, {0, 1}}, .offset = share.add_part(16), .row_stride = 1});
    Saver saver(cluster.storage(ranks.rank()), ranks, share, cluster.options);
    for (const int step : {1, 2}) {
      const std::vector<float> values(4, static_cast<float>(100 * step + ranks.rank()));
      saver.begin({.progress = {.step = step}}, kRun)->write(0, std::as_bytes(std::span(values)));
      saver.wait();
    }
  });
  FileSystem& disk = cluster.disk();
  const fs::path first = on_shelf(cluster, Level::run, 1), second = on_shelf(cluster, Level::run, 2);
  const auto read_row = [&](int64_t row) {
    float value = 0;
    Reader(disk, second).read(tensor, row, {&value, 1});
    return value;
  };
  for (int rank = 0; rank < 9; ++rank) disk.remove(second / name_of_rank_file(rank));
  EXPECT_EQ(read_row(37), 209);
  flip_byte(disk, second / name_of_rank_file(10), 30);
  EXPECT_TRUE(refused([&] { read_row(41); }, {"rank-00010.bin", "damaged"}));
  disk.write_file(second / name_of_rank_file(11), disk.read_file(first / name_of_rank_file(11), 1 << 20));
  EXPECT_TRUE(refused([&] { read_row(47); }, {"rank-00011.bin", "damaged"}));
}

TEST(Indexes, NeedEachElementToHaveOneWriter) {
  const Cluster cluster({0, 0});
  on_threads(2, [&](RankGroup& ranks) {
    Share share;
    share.add_extent({.name = "w", .kind = std::string(kWeights), .shape = {4, 1}},
                     {.box = {{ranks.rank(), 2}, {0, 1}}, .offset = share.add_part(8), .row_stride = 1});
    EXPECT_THROW(Saver(cluster.storage(ranks.rank()), ranks, share, cluster.options), Error);
  });
}

TEST(Levels, NeverHoldMoreThanTheyMay) {
  Cluster cluster({0, 0});
  cluster.options.levels = kAll;
  cluster.options.keep = 2;
  cluster.disk().before_change = [&](std::string_view /*operation*/, const fs::path& /*path*/) {
    for (const Level level : kLevels) {
      for (const fs::path& shelf : cluster.storage().shelves(level))
        EXPECT_LE(cluster.disk().list(shelf).size(), level == Level::run ? 3U : 2U);
    }
  };
  ASSERT_EQ(cluster.save({1, 2, 3, 4, 5}), "");
  EXPECT_EQ(cluster.disk().list("/run/checkpoints"),
            (std::vector<std::string>{"step-00000004", "step-00000005"}));
}

TEST(Levels, TheNewestCompleteStepWins) {
  Cluster cluster({0, 1});
  int64_t step = 0;
  for (const ByLevel<bool>& levels : {kRun, kLocal, kMemory}) {
    cluster.options.levels = levels;
    ASSERT_EQ(cluster.save({++step}), "");
  }
  EXPECT_EQ(cluster.resume().step, 3);
  cluster.disk().remove_all(cluster.storage().shelves(Level::memory).at(1));
  const Cluster::Resumed resumed = cluster.resume();
  EXPECT_EQ(resumed.step, 2);
  EXPECT_TRUE(mentions(resumed.notices, {"step-00000003/rank-0000", "missing"}));
  cluster.disk().remove_all("/nvme");
  EXPECT_EQ(cluster.resume().step, 1);
}

TEST(Levels, SurviveTheLossOfAnyOneHost) {
  Cluster cluster({0, 1, 1, 2, 1}, true);
  cluster.shape = {1500, 2000};
  cluster.options.levels = kLocal;
  ASSERT_EQ(cluster.save({1}), "");
  for (int lost = 0; lost < 3; ++lost) {
    Cluster after = cluster;
    after.disks[lost] = std::make_shared<ForgetfulFileSystem>();
    after.hosts = {2, 0, 1};
    const Cluster::Resumed resumed = after.resume();
    EXPECT_EQ(resumed.step, 1) << resumed.refusal;
  }
  cluster.disks[0] = cluster.disks[1] = std::make_shared<ForgetfulFileSystem>();
  EXPECT_TRUE(mentions(cluster.resume().refusal, {"none is usable", "rank-00000.bin", "missing"}));
}

TEST(Levels, APartnerStandsInForADamagedFile) {
  Cluster cluster({0, 1}, true);
  cluster.options.levels = kLocal;
  ASSERT_EQ(cluster.save({1}), "");
  flip_byte(cluster.disk(0), on_shelf(cluster, Level::local, 1) / "rank-00000.bin", 5);
  const Cluster::Resumed resumed = cluster.resume();
  EXPECT_EQ(resumed.step, 1);
  EXPECT_TRUE(mentions(resumed.notices, {"rank-00000.bin", "damaged", "Another copy"}));
}

TEST(Levels, BelongToOneRunFolder) {
  Cluster cluster({0});
  cluster.options.levels = kMemory;
  ASSERT_EQ(cluster.save({1}), "");
  Storage copied = cluster.storage(), remade = cluster.storage();
  copied.run_folder = "/copy";
  remade.run_id = "other";
  const auto alone = lone_rank(0);
  Reporter reporter;
  for (const Storage& other : {copied, remade}) EXPECT_EQ(Search(other, *alone, reporter).current(), nullptr);

  const auto sweep_with = [&](bool can_go_on) {
    sweep(remade, Level::memory, [&](const fs::path& run_folder, const std::string& id) {
      EXPECT_EQ(run_folder.string() + id, "/runid");
      return can_go_on;
    });
    return cluster.disk().exists(cluster.storage().home(Level::memory));
  };
  EXPECT_TRUE(sweep_with(true));
  {
    const HostShelf running(cluster.storage(), Level::memory);
    EXPECT_TRUE(sweep_with(false));
  }
  EXPECT_FALSE(sweep_with(false));
}

TEST(Levels, ASlowCopyHoldsUpNothingButTheGenerationThatItReads) {
  Cluster cluster({0});
  cluster.options.levels = {{true, false, true}};
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  cluster.disk().before_change = [&](std::string_view operation, const fs::path& path) {
    if (operation == "write" && path.native().starts_with("/run/")) released.wait();
  };
  const auto alone = lone_rank(0);
  const Columns columns(cluster.shape, *alone);
  Saver saver(cluster.storage(), *alone, columns.share(), cluster.options);
  for (const int64_t step : {1, 2}) {
    EXPECT_FALSE(saver.is_held_up_by_copies());
    columns.write(step,
                  *saver.begin({.run_id = "id", .progress = {.step = step}}, step == 1 ? kRun : kMemory));
    while (saver.poll().empty()) std::this_thread::yield();
  }
  EXPECT_TRUE(saver.is_held_up_by_copies());
  release.set_value();
  EXPECT_EQ(saver.wait(kMemory).at(0).path, "/run/checkpoints/step-00000001");
  EXPECT_FALSE(saver.must_wait(kAll));
}

TEST(Levels, ASaveThatIsNeverFilledLeavesNothing) {
  const Cluster cluster({0});
  const auto alone = lone_rank(0);
  Saver(cluster.storage(), *alone, Columns(cluster.shape, *alone).share(), cluster.options)
      .begin({.progress = {.step = 1}}, kRun);
  EXPECT_TRUE(cluster.disk().list("/run/checkpoints").empty());
}

TEST(Levels, RoomIsCheckedFirst) {
  Cluster cluster({0});
  cluster.options.keep = 3;
  cluster.disk().room = 4 * 8192;  // and the attachments need a little more
  EXPECT_TRUE(mentions(cluster.save({1}), {"/run/checkpoints", "4 checkpoints", "checkpoint.keep"}));
  cluster.disk().room = 5 * 8192;
  EXPECT_EQ(cluster.save({1, 2, 3}), "");
  cluster.disk().room = 9000;  // what it holds already counts
  EXPECT_EQ(cluster.save({4}), "");
  cluster.options.keep = 1;
  cluster.disk().room = 100;  // a save comes before its pruning
  EXPECT_TRUE(mentions(cluster.save({5}), {"/run/checkpoints", "free"}));
  cluster.options.levels = kMemory;
  EXPECT_TRUE(mentions(cluster.save({5}), {"shared memory", "--shm-size"}));
}

using Damage = std::function<void(FileSystem& disk, const fs::path& file)>;

TEST(Damage, IsNamedAndThePreviousCheckpointIsUsed) {
  const std::vector<Damage> damages = {
      [](FileSystem& disk, const fs::path& file) { flip_byte(disk, file, 1); },
      [](FileSystem& disk, const fs::path& file) { flip_byte(disk, file, disk.open(file)->size() - 1); },
      [](FileSystem& disk, const fs::path& file) {
        disk.open_to_write(file)->resize(disk.open(file)->size() - 1);
      },
      [](FileSystem& disk, const fs::path& file) { disk.open_to_write(file)->resize(0); },
      [](FileSystem& disk, const fs::path& file) { disk.remove(file); }};
  for (const Damage& damage : damages) {
    for (const char* name : {"manifest.pb", "rank-00001.bin", "config.json"}) {
      Cluster cluster({0, 0});
      cluster.options.keep = 2;
      ASSERT_EQ(cluster.save({10, 20}), "");
      const fs::path newer = on_shelf(cluster, Level::run, 20) / name,
                     older = on_shelf(cluster, Level::run, 10) / name;
      damage(cluster.disk(), newer);
      std::mt19937 random;
      const Cluster worse = cluster.crash(1, random);
      const Cluster::Resumed resumed = cluster.resume();
      EXPECT_EQ(resumed.step, 10);
      EXPECT_TRUE(mentions(resumed.notices, {newer.native(), "step-00000020.set-aside"}));
      EXPECT_EQ(cluster.save({20}), "");

      damage(worse.disk(), older);
      EXPECT_TRUE(mentions(worse.resume().refusal, {"none is usable", newer.native(), older.native()}));
      EXPECT_EQ(worse.disk().list("/run/checkpoints").size(), 2U);
    }
  }
}

TEST(Damage, ANewerFormatIsRefusedRatherThanPassedOver) {
  Cluster cluster({0});
  cluster.options.keep = 2;
  ASSERT_EQ(cluster.save({10, 20}), "");
  const fs::path path = on_shelf(cluster, Level::run, 20) / kManifestName;
  std::string bytes = cluster.disk().read_file(path, 1 << 20);
  bytes[kFormatOffset] = kFormat + 1;
  cluster.disk().write_file(path, with_checksum(bytes));
  EXPECT_TRUE(mentions(cluster.resume().refusal, {path.native(), "format 5", "newer version"}));
}

}  // namespace
}  // namespace strata::checkpoint
