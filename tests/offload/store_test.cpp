#include "offload/store.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <map>
#include <random>

#include "core/dtype.h"
#include "tests/offload/fixtures.h"

namespace strata {
namespace {

class StoreTest : public testing::Test {
 protected:
  StoreOptions options(int folders, int64_t bytes, std::optional<IoEngine> engine = {}) {
    StoreOptions result = {.engine = engine, .bytes = bytes, .system_calls = &calls_};
    for (int i = 0; i < folders; ++i) result.folders.push_back(folder(i));
    return result;
  }

  std::string folder(int index) const { return root_.path() / ("disk" + std::to_string(index)); }

  // Leaves out what this machine causes: a temporary folder on tmpfs, or an engine that is really blocked.
  std::vector<std::string> notices_with(std::string_view part) const {
    std::vector<std::string> found = reporter_.notices;
    std::erase_if(found, [&](const std::string& notice) { return !mentions(notice, {part}); });
    return found;
  }

  TemporaryFolder root_;
  FaultyCalls calls_;
  RecordingReporter reporter_;
};

class StoreOnEngine : public StoreTest, public testing::WithParamInterface<IoEngine> {
 protected:
  void SetUp() override {
    if (!is_available(GetParam())) GTEST_SKIP() << "this system does not allow the engine";
  }
};

INSTANTIATE_TEST_SUITE_P(Every, StoreOnEngine, testing::ValuesIn(kIoEngines), engine_name);

bool round_trips(Store::Channel& channel, int64_t offset, int64_t bytes, uint64_t seed = 1) {
  const Blocks written(bytes, seed);
  const Blocks read(bytes);
  channel.write({{{offset, written.span()}}});
  channel.read({{{offset, read.span()}}});
  return read == written;
}

// The same file, without direct I/O, so that a test can look at it or damage it.
int reopen(int descriptor) {
  return ::open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDWR);
}

TEST_P(StoreOnEngine, GivesBackWhatWasWritten) {
  Store store(options(3, 30 * kMiB, GetParam()), reporter_);
  EXPECT_EQ(store.engine(), GetParam());
  EXPECT_TRUE(mentions(store.describe(), {"30", "MiB", folder(0), folder(2), name_of(GetParam())}));
  const auto channel = store.open_channel();
  for (const int64_t bytes : {0, 1, 4095, 4096, 4097, 28824000}) {
    EXPECT_TRUE(round_trips(*channel, kMiB - 4096, bytes, bytes)) << bytes;
  }
}

// Each thread rewrites its own part with extents of changing places and sizes, several to a call.
TEST_P(StoreOnEngine, ServesSixChannelsAtOnce) {
  constexpr int64_t kPart = 3 * kMiB + 4096;
  Store store(options(2, 6 * kPart, GetParam()), reporter_);
  const auto work = [&](int part) {
    const auto channel = store.open_channel();
    std::mt19937 chance(part);
    for (int round = 0; round < 4; ++round) {
      std::vector<Blocks> written, read;
      std::vector<Extent> writes, reads;
      for (int64_t at = part * kPart; writes.size() < 3;) {
        const int64_t bytes = 1 + chance() % kMiB;
        writes.push_back({at, written.emplace_back(bytes, chance()).span()});
        reads.insert(reads.begin(), {at, read.emplace_back(bytes).span()});
        at += whole_blocks(bytes);
      }
      channel->write(writes);
      channel->read(reads);
      EXPECT_TRUE(read == written) << "part " << part << ", round " << round;
    }
  };
  std::vector<std::future<void>> threads(6);
  for (int part = 0; part < 6; ++part) threads[part] = std::async(std::launch::async, work, part);
  for (std::future<void>& thread : threads) thread.get();
}

TEST_P(StoreOnEngine, NamesTheFolderAndCauseOfAFailure) {
  Store store(options(2, 4 * kMiB, GetParam()), reporter_);
  const auto channel = store.open_channel();
  const Blocks data(4 * kMiB, 1);
  const Extent extent = {0, data.span()};
  const auto fail_second_disk = [&](int error) {
    calls_.on_attempt = [&, error](const IoRequest& attempt) {
      return attempt.descriptor == calls_.opened.at(1) ? -error : std::ssize(attempt.memory);
    };
  };
  channel->write({&extent, 1});
  fail_second_disk(EIO);
  EXPECT_TRUE(fails([&] { channel->read({&extent, 1}); }, {"read", folder(1), "Input/output error"}));
  fail_second_disk(ENOSPC);
  EXPECT_TRUE(fails([&] { channel->write({&extent, 1}); }, {"write", folder(1), "No space left"}));
  calls_.on_attempt = nullptr;
  EXPECT_TRUE(fails([&] { channel->read({&extent, 1}); }, {"holds no extent"})) << "after a torn write";
  EXPECT_TRUE(round_trips(*channel, 0, 4 * kMiB));
}

TEST_P(StoreOnEngine, NoticesDamageOnDisk) {
  constexpr int64_t kBytes = 2 * kMiB + 5;
  Store store(options(1, kBytes, GetParam()), reporter_);
  const auto channel = store.open_channel();
  const int file = reopen(calls_.opened.at(0));
  const Blocks data(kBytes);
  const auto read = [&] { channel->read({{{0, data.span()}}}); };
  for (const int64_t at : {int64_t{0}, kMiB - 1, kMiB, kBytes - 1}) {
    ASSERT_TRUE(round_trips(*channel, 0, kBytes));
    char byte = 0;
    ASSERT_EQ(::pread(file, &byte, 1, at), 1);
    byte ^= 4;
    ASSERT_EQ(::pwrite(file, &byte, 1, at), 1);
    EXPECT_TRUE(fails(read, {folder(0), "checksum"})) << at;
  }
  ASSERT_TRUE(round_trips(*channel, 0, kBytes));
  ASSERT_EQ(::ftruncate(file, 2 * kMiB), 0);
  EXPECT_TRUE(fails(read, {folder(0), "ended early"}));
  ::close(file);
}

TEST_F(StoreTest, NoticesAWriteThatTheDiskLost) {
  Store store(options(1, 4096), reporter_);
  const auto channel = store.open_channel();
  ASSERT_TRUE(round_trips(*channel, 0, 4096, 1));
  const Blocks earlier(4096, 1);
  calls_.on_moved = [&](const IoRequest& moved) {
    if (moved.direction == IoDirection::write) {
      ASSERT_EQ(::pwrite(moved.descriptor, earlier.span().data(), 4096, 0), 4096);
    }
  };
  EXPECT_TRUE(fails([&] { round_trips(*channel, 0, 4096, 2); }, {"checksum"}));
}

TEST_F(StoreTest, ReadsOnlyWholeExtentsThatStillLive) {
  constexpr int64_t kBlock = kIoBlockBytes;
  Store store(options(1, 8 * kBlock), reporter_);
  const auto channel = store.open_channel();
  std::map<int64_t, int64_t> live;  // bytes by offset
  const Blocks data(4 * kBlock);
  std::mt19937 chance(1);
  for (int round = 0; round < 40; ++round) {
    const int64_t offset = chance() % 5 * kBlock;
    const int64_t bytes = (1 + chance() % 3) * kBlock;
    channel->write({{{offset, data.span().first(bytes)}}});
    std::erase_if(live,
                  [&](auto old) { return old.first < offset + bytes && offset < old.first + old.second; });
    live[offset] = bytes;
    for (int64_t at = 0; at < 5 * kBlock; at += kBlock) {
      for (const int64_t size : {kBlock - 1, kBlock, 2 * kBlock, 3 * kBlock}) {
        EXPECT_EQ(static_cast<bool>(fails(
                      [&] {
                        channel->read({{{at, data.span().first(size)}}});
                      },
                      {"holds no extent"})),
                  !live.contains(at) || live[at] != size);
      }
    }
  }
}

TEST_F(StoreTest, DealsStripesToPreallocatedFiles) {
  constexpr int64_t kBytes = 7 * kMiB + 1;
  Store store(options(3, kBytes), reporter_);
  const auto size_of = [](int descriptor) {
    struct stat status = {};
    ::fstat(descriptor, &status);
    EXPECT_GE(status.st_blocks * 512, status.st_size) << "the space is claimed";
    return status.st_size;
  };
  for (const int descriptor : calls_.opened) EXPECT_EQ(size_of(descriptor), 3 * kMiB);
  const Blocks data(kBytes, 1);
  store.open_channel()->write({{{0, data.span()}}});
  for (int stripe = 0; stripe < 7; ++stripe) {
    const Blocks found(kMiB);
    const int descriptor = calls_.opened.at(stripe % 3);
    ASSERT_EQ(::pread(descriptor, found.span().data(), kMiB, stripe / 3 * kMiB), kMiB);
    EXPECT_EQ(std::memcmp(found.span().data(), &data.span()[stripe * kMiB], kMiB), 0) << stripe;
    EXPECT_EQ(size_of(descriptor), 3 * kMiB);
  }
}

TEST_F(StoreTest, FallsBackWithOneNotice) {
  struct Row {
    int ring_error, aio_error;
    std::optional<IoEngine> asked;
    IoEngine expected;
    std::string_view cause;
  };
  for (const Row& row : {Row{EPERM, 0, {}, IoEngine::libaio, "not permitted"},
                         Row{ENOSYS, 0, IoEngine::io_uring, IoEngine::libaio, "not implemented"},
                         Row{ENOMEM, 0, {}, IoEngine::libaio, "memlock"},
                         Row{EPERM, EAGAIN, {}, IoEngine::threads, "aio-max-nr"},
                         Row{0, EAGAIN, IoEngine::libaio, IoEngine::threads, "aio-max-nr"}}) {
    if (!is_available(row.expected) || !has_direct_io(root_.path())) continue;
    reporter_.notices.clear();
    calls_.on_setup = [&](IoEngine engine) {
      return engine == IoEngine::io_uring ? -row.ring_error : engine == IoEngine::libaio ? -row.aio_error : 0;
    };
    Store store(options(2, 2 * kMiB, row.asked), reporter_);
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(round_trips(*store.open_channel(), 0, 2 * kMiB));
    EXPECT_EQ(store.engine(), row.expected);
    const std::vector<std::string> notices = notices_with("offloading uses");
    ASSERT_EQ(notices.size(), 1);
    EXPECT_TRUE(mentions(notices[0], {row.cause, "through " + std::string(name_of(row.expected))}));
  }
}

TEST_F(StoreTest, FallsBackWhenALimitIsReachedByALaterChannel) {
  int setups = 0;
  calls_.on_setup = [&](IoEngine engine) {
    return ++setups > 2 && engine != IoEngine::threads ? -ENOMEM : 0;
  };
  Store store(options(1, kMiB), reporter_);
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(round_trips(*store.open_channel(), 0, kMiB));
  EXPECT_EQ(store.engine(), IoEngine::threads);
  EXPECT_EQ(notices_with("offloading uses").size(), 1);
}

// Whether the file system refuses the flag or the transfers, and with io_uring blocked as well.
TEST_F(StoreTest, GoesOnWithoutDirectIo) {
  for (const bool refuses_flag : {true, false}) {
    reporter_.notices.clear();
    calls_.direct_error = refuses_flag ? EINVAL : 0;
    calls_.on_setup = [](IoEngine engine) { return engine == IoEngine::io_uring ? -EPERM : 0; };
    calls_.on_attempt = [](const IoRequest& attempt) {
      return (::fcntl(attempt.descriptor, F_GETFL) & O_DIRECT) != 0 ? -EINVAL : std::ssize(attempt.memory);
    };
    Store store(options(2, 3 * kMiB), reporter_);
    EXPECT_TRUE(round_trips(*store.open_channel(), 4096, 2 * kMiB + 1));
    const std::vector<std::string> notices = notices_with("offloading uses");
    ASSERT_EQ(notices.size(), 1);
    EXPECT_TRUE(mentions(notices[0], {"io_uring", folder(0), folder(1), "buffered I/O through threads"}));
  }
}

TEST_F(StoreTest, UsesDirectIoAndSaysNothingWhereAllIsWell) {
  if (!has_direct_io(root_.path())) GTEST_SKIP() << "the temporary folder has no direct I/O";
  const Store store(options(1, kMiB, IoEngine::threads), reporter_);
  EXPECT_NE(::fcntl(calls_.opened.at(0), F_GETFL) & O_DIRECT, 0);
  EXPECT_EQ(notices_with("tmpfs"), reporter_.notices);
}

TEST_F(StoreTest, WorksWithoutNamelessFilesOrPreallocation) {
  calls_.nameless_error = EOPNOTSUPP;
  calls_.allocate_error = EOPNOTSUPP;
  Store store(options(1, kMiB), reporter_);
  EXPECT_EQ(::lseek(calls_.opened.at(0), 0, SEEK_END), kMiB);
  EXPECT_TRUE(round_trips(*store.open_channel(), 0, kMiB));
  EXPECT_TRUE(fs::is_empty(folder(0)));
}

TEST_F(StoreTest, WarnsOfTmpfs) {
  if (::access("/dev/shm", W_OK) != 0) GTEST_SKIP() << "there is no /dev/shm";
  Store store({.folders = {"/dev/shm"}, .bytes = 4096}, reporter_);
  EXPECT_TRUE(round_trips(*store.open_channel(), 0, 4096));
  ASSERT_EQ(notices_with("tmpfs").size(), 1);
  EXPECT_TRUE(mentions(notices_with("tmpfs")[0], {"/dev/shm", "memory"}));
}

TEST_F(StoreTest, RefusesWhatCannotWork) {
  const auto open = [&](const StoreOptions& options) {
    return [this, options] { Store(options, reporter_); };
  };
  EXPECT_TRUE(refused(open(options(1, int64_t{1} << 50)), {"needs", folder(0), "available"}));
  const fs::path file = root_.write("file", "");
  EXPECT_TRUE(refused(open({{file / "below"}, {}, 1}), {file.string(), "Not a directory", "nvme_paths"}));
  EXPECT_TRUE(refused(open({{"/proc"}, {}, 1}), {"/proc", "nvme_paths"}));

  calls_.disk_free_bytes = (16 + 20) * kMiB;
  EXPECT_TRUE(refused(open(options(2, 21 * kMiB)), {"21.0", "20.0", folder(0), folder(1)}));
  calls_.allocate_error = ENOSPC;  // another job was quicker
  EXPECT_TRUE(refused(open(options(2, kMiB)), {"needs", folder(0)}));
  calls_.allocate_error = EDQUOT;
  EXPECT_TRUE(refused(open(options(2, kMiB)), {"quota", folder(0)}));
}

TEST_F(StoreTest, RoomIsWhatAStoreCanTake) {
  const auto free_bytes = static_cast<double>(fs::space(root_.path()).available);
  EXPECT_NEAR(room_in({folder(0)}), free_bytes,
              free_bytes / 10 + 64 * kMiB);  // others use the disk meanwhile

  calls_.disk_free_bytes = (16 + 11) * kMiB;
  const int64_t room = room_in(options(3, 0).folders, &calls_);
  EXPECT_EQ(room, 9 * kMiB) << "three folders on one disk";
  EXPECT_TRUE(fs::is_empty(root_.path()));
  EXPECT_TRUE(round_trips(*Store(options(3, room), reporter_).open_channel(), room - 4096, 4096));
  EXPECT_TRUE(refused([&] { Store(options(3, room + 1), reporter_); }, {"available"}));
}

TEST_F(StoreTest, RefusesAFileLargerThanTheProcessMayWrite) {
  rlimit before = {};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit lowered = {64 * kMiB, before.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &lowered), 0);
  EXPECT_TRUE(refused([&] { Store(options(1, 65 * kMiB), reporter_); }, {"65.0", "64.0"}));
  ::setrlimit(RLIMIT_FSIZE, &before);
}

TEST_F(StoreTest, TwoShareAFolder) {
  Store first(options(1, kMiB), reporter_);
  Store second(options(1, kMiB), reporter_);
  ASSERT_TRUE(round_trips(*first.open_channel(), 0, kMiB, 1));
  ASSERT_TRUE(round_trips(*second.open_channel(), 0, kMiB, 2));
  const Blocks read(kMiB);
  first.open_channel()->read({{{0, read.span()}}});
  EXPECT_TRUE(read == Blocks(kMiB, 1));
}

TEST_F(StoreTest, LeavesNothingWhenKilled) {
  for (const int nameless_error : {0, EOPNOTSUPP}) {
    calls_.nameless_error = nameless_error;
    const pid_t child = ::fork();
    if (child == 0) {
      Store store(options(1, kMiB), reporter_);
      struct stat status = {};
      ::fstat(calls_.opened.at(0), &status);
      if (round_trips(*store.open_channel(), 0, kMiB) && status.st_nlink == 0) ::raise(SIGKILL);
      ::_exit(1);
    }
    int status = 0;
    ASSERT_EQ(::waitpid(child, &status, 0), child);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    EXPECT_TRUE(fs::is_empty(folder(0)));
  }
}

}  // namespace
}  // namespace strata
