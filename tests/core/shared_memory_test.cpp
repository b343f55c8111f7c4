#include "core/shared_memory.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "core/error.h"
#include "tests/support.h"

namespace strata {
namespace {

constexpr int64_t kBytes = 3 * 4096;

std::string failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(SharedMemory, ShowsOneProcessWhatAnotherWrote) {
  const auto memory = SharedMemory::create(kBytes);
  const SharedMemory::Address address = memory->address();
  EXPECT_EQ(memory->bytes().back(), std::byte{0});
  EXPECT_EXIT(
      {
        const auto attached = SharedMemory::attach(address);
        attached->bytes().back() = std::byte{7};
        raise(SIGKILL);
      },
      testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(memory->bytes().back(), std::byte{7});
}

TEST(SharedMemory, OutlivesItsMakerButHasNoName) {
  auto memory = SharedMemory::create(kBytes);
  const SharedMemory::Address address = memory->address();
  const auto attached = SharedMemory::attach(address);
  memory->bytes().front() = std::byte{5};
  memory.reset();
  EXPECT_EQ(attached->bytes().front(), std::byte{5});
  EXPECT_TRUE(
      mentions(failure_of([&] { SharedMemory::attach(address); }), {"Cannot reach", "one container"}));
}

// The process that takes a page decides its NUMA node.
TEST(SharedMemory, HasItsPagesTakenInEqualPartsByThoseWhoShareIt) {
  constexpr int64_t kLarge = 24 << 20;
  const auto memory = SharedMemory::create(kLarge);
  const auto taken_bytes = [&] {
    struct stat status = {};
    EXPECT_EQ(fstat(static_cast<int>(memory->address().descriptor), &status), 0);
    return 512 * status.st_blocks;
  };
  for (int part = 0; part < 3; ++part) {
    EXPECT_EQ(taken_bytes(), part * kLarge / 3);
    SharedMemory::attach(memory->address())->claim(part, 3);
  }
  EXPECT_EQ(taken_bytes(), kLarge);
}

TEST(SharedMemory, IsNotMistakenForAnother) {
  const auto memory = SharedMemory::create(kBytes), other = SharedMemory::create(kBytes);
  SharedMemory::Address address = memory->address();
  address.descriptor = other->address().descriptor;
  EXPECT_TRUE(mentions(failure_of([&] { SharedMemory::attach(address); }), {"something else"}));
}

TEST(SharedMemory, NamesALimitOnFileSizes) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small = {4096, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const std::string failure = failure_of([] { SharedMemory::create(kBytes); });
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(mentions(failure, {"ulimit -f"}));
}

}  // namespace
}  // namespace strata
