#include <gtest/gtest.h>
#include <sched.h>

#include <cmath>
#include <future>
#include <latch>
#include <thread>

#include "core/conformance/conformance.h"
#include "core/cpu/cpu_device.h"
#include "core/cpu/cpu_stream.h"
#include "core/cpu/host.h"
#include "core/cpu/thread_pool.h"
#include "core/error.h"
#include "tests/support.h"

namespace strata {
namespace {

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

template <typename T>
Tensor scalar(T& value, DType dtype = DType::f32) {
  return Tensor::vector(reinterpret_cast<std::byte*>(&value), dtype, 1);
}

// Holds a stream at the current point until it is opened.
class Gate {
 public:
  explicit Gate(Stream& stream) {
    dynamic_cast<cpu::CpuStream&>(stream).call([opened = promise_.get_future().share()] { opened.wait(); });
  }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
};

class CpuStreams : public testing::Test {
 protected:
  float from = 1, to = 0;
  std::unique_ptr<Device> device = open_cpu_device({.threads = 1});
  std::unique_ptr<Event> event = device->create_event(Timing::untimed);
  std::unique_ptr<Stream> first = device->create_stream(StreamKind::compute);
  std::unique_ptr<Stream> second = device->create_stream(StreamKind::compute);
};

TEST_F(CpuStreams, Conform) {
  for (const auto seed : {std::optional<uint64_t>(), {1}, {2}}) {
    const auto tested = open_cpu_device({.threads = 1, .disturbance_seed = seed});
    for (const auto& test_case : conformance::stream_cases()) {
      EXPECT_EQ(conformance::run_case(*tested, test_case), "") << test_case.name;
    }
  }
}

TEST_F(CpuStreams, AWaitIgnoresLaterRecordsAndOutlivesItsEvent) {
  Gate waiter(*second);
  first->record(*event);
  second->wait(*event);
  second->launch(ops::Convert{scalar(from), scalar(to)});
  Gate recorder(*first);
  first->record(*event);
  event.reset();

  waiter.open();
  second->synchronize();
  EXPECT_EQ(to, 1);
  recorder.open();
}

TEST_F(CpuStreams, TakeMoreWorkThanTheirRingHolds) {
  int32_t id = 0;
  for (int i = 0; i < 5000; ++i)
    first->launch(ops::Embedding{scalar(id, DType::i32), scalar(from), scalar(to), true});
  first->synchronize();
  EXPECT_EQ(to, 5000);
}

TEST_F(CpuStreams, AFailureReachesEveryWaiterAndStopsLaterWork) {
  int32_t id = 7;
  Gate gate(*first);
  first->launch(ops::Embedding{scalar(id, DType::i32), scalar(from), scalar(to)});
  first->record(*event);
  second->wait(*event);
  second->launch(ops::Convert{scalar(from), scalar(to)});
  auto sleeper = std::async(std::launch::async, [&] { return error_of([&] { event->synchronize(); }); });
  gate.open();

  EXPECT_TRUE(mentions(sleeper.get(), {"token id 7", "0 to 0"}));
  EXPECT_TRUE(mentions(error_of([&] { second->synchronize(); }), {"token id 7"}));
  EXPECT_TRUE(mentions(error_of([&] { first->synchronize(); }), {"token id 7"}));
  EXPECT_TRUE(
      mentions(error_of([&] { device->create_stream(StreamKind::upload)->synchronize(); }), {"token id 7"}));
  EXPECT_EQ(to, 0);
}

TEST_F(CpuStreams, TooLittleScratchIsAnError) {
  first->launch(ops::Linear{.x = scalar(from), .weight = scalar(from), .y = scalar(to)});
  EXPECT_TRUE(mentions(error_of([&] { first->synchronize(); }), {"linear", "scratch", "has 0"}));
}

TEST(CpuDevice, DisturbedMemoryStartsAsNan) {
  const auto device = open_cpu_device({.disturbance_seed = 1});
  const auto arena = device->allocate(Tier::host, 4000);
  EXPECT_TRUE(std::isnan(reinterpret_cast<const float*>(arena->bytes().data())[999]));
  EXPECT_TRUE(std::isnan(bf16_to_float(reinterpret_cast<const uint16_t*>(arena->bytes().data())[0])));
}

TEST(CpuDevice, AnImpossibleArenaIsAnError) {
  const auto device = open_cpu_device({});
  EXPECT_TRUE(
      mentions(error_of([&] { device->allocate(Tier::device, int64_t{1} << 60); }), {"Cannot allocate"}));
}

TEST(CpuDevice, AnUnknownInstructionSetIsRefused) {
  EXPECT_TRUE(refused([] { select_cpu_instruction_set("MMX"); }, {"MMX"}));
}

TEST(ThreadPool, RunsEachTaskOnceOnAThreadOfItsOwn) {
  cpu::ThreadPool pool(4);
  for (int round = 0; round < 2000; ++round) {
    int runs[40] = {};
    std::atomic<int> busy[4] = {};
    pool.run(round % 40, [&](int64_t task, int thread) {
      EXPECT_EQ(++busy[thread], 1);
      if (task == 38) std::this_thread::sleep_for(std::chrono::milliseconds(1));  // the others fall asleep
      ++runs[task];
      --busy[thread];
    });
    for (int task = 0; task < 40; ++task) ASSERT_EQ(runs[task], task < round % 40 ? 1 : 0) << round;
  }
}

TEST(ThreadPool, RunsTasksAtTheSameTime) {
  std::latch all_started(3);
  cpu::ThreadPool(3).run(3, [&](int64_t, int) { all_started.arrive_and_wait(); });
  EXPECT_TRUE(all_started.try_wait());
}

TEST(Host, CoresFollowTheAffinityMask) {
  std::thread([] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_EQ(usable_cores(), 1);
  }).join();
}

class HostLimits : public testing::Test {
 protected:
  HostLimits() {
    root.write("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\n");
  }

  void expect_memory(int64_t total_gib, int64_t free_gib) const {
    const HostMemory memory = cpu::memory_within_limits(root.path());
    EXPECT_EQ(memory.total_bytes, total_gib * kGiB);
    EXPECT_EQ(memory.free_bytes, free_gib * kGiB);
  }

  TemporaryFolder root;
};

TEST_F(HostLimits, NoneWithoutControlGroups) {
  EXPECT_FALSE(cpu::core_quota(root.path()));
  expect_memory(64, 32);
}

TEST_F(HostLimits, AnAncestorBindsInVersion2) {
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/job/memory.max", "8589934592\n");
  root.write("sys/fs/cgroup/job/memory.current", "5368709120\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 5\ninactive_file 2147483648\nactive_file 1073741824\n");
  EXPECT_EQ(cpu::core_quota(root.path()), 3);
  expect_memory(8, 6);
}

TEST_F(HostLimits, TheThrottlingLimitBindsToo) {
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "8589934592\n");
  root.write("sys/fs/cgroup/job/step/memory.high", "max\n");
  root.write("sys/fs/cgroup/job/memory.high", "4294967296\n");
  root.write("sys/fs/cgroup/job/memory.current", "2147483648\n");
  root.write("sys/fs/cgroup/job/memory.stat", "inactive_file 1073741824\n");
  expect_memory(4, 3);
  root.write("sys/fs/cgroup/job/memory.high", "17179869184\n");
  expect_memory(8, 8);
}

// Docker names the host's path, but mounts the group itself as the root.
TEST_F(HostLimits, AContainerBindsInVersion1) {
  root.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4294967296\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "2147483648\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 1073741824\n");
  EXPECT_EQ(cpu::core_quota(root.path()), 1);
  expect_memory(4, 3);
}

TEST_F(HostLimits, NoneInAnUnlimitedVersion1Group) {
  root.write("proc/self/cgroup", "4:cpu:/\n3:memory:/\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_FALSE(cpu::core_quota(root.path()));
  expect_memory(64, 32);
}

}  // namespace
}  // namespace strata
