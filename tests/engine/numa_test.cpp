// hwloc is shown hosts of two NUMA nodes, made of this machine's own CPUs, and binds to them for real.

#include <fmt/format.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "core/communicator.h"
#include "core/cpu/cpu_device.h"
#include "core/topology/topology.h"
#include "planner/cluster/probes.h"
#include "tests/emulator/emulator.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

using Cpus = std::vector<int>;

constexpr const char* kGpu = "0000:e3:00.0";  // where the emulator has it

Cpus cpus_of_thread() {
  cpu_set_t mask;
  EXPECT_EQ(sched_getaffinity(0, sizeof mask, &mask), 0);
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

void bind_thread(const Cpus& cpus) {
  cpu_set_t mask = {};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  EXPECT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
}

// MPOL_DEFAULT and so on, or -1 if the system does not tell.
int memory_policy() {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  return policy;
}

bool prefers_a_node() {
  return memory_policy() == MPOL_PREFERRED || memory_policy() == MPOL_PREFERRED_MANY;
}

// Of the environment, for a while.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

// Node 0 has the GPU and the CPU `near_`. Node 1 has `far_`.
class TwoNodes : public testing::Test {
 protected:
  void SetUp() override {
    if (all_.size() < 2 || all_[1] >= 24 || memory_policy() != MPOL_DEFAULT)
      GTEST_SKIP() << "This needs two of the first 24 CPUs, and leave to set a memory policy.";
    near_ = all_[1];
    far_ = all_[0];
    emulator::reset();
    show_host(1U << near_, 1U << far_);
  }

  void TearDown() override {
    bind_thread(all_);
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
  }

  // The masks are of each node's CPUs, and of those that the control group allows.
  void show_host(unsigned near, unsigned far, unsigned allowed = ~0U) {
    const auto sets = [](unsigned cpus, unsigned nodes) {
      return fmt::format(
          R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="{1:#x}" complete_nodeset="{1:#x}")", cpus,
          nodes);
    };
    const auto package = [&](unsigned node, unsigned cpus) {
      std::string text = fmt::format(
          R"(<object type="Package" os_index="{0}" {1}><object type="NUMANode" os_index="{0}" {1}/>)", node,
          sets(cpus, 1U << node));
      for (unsigned cpu = 0; cpu < 32; ++cpu) {
        if ((cpus >> cpu & 1U) != 0)
          text += fmt::format(R"(<object type="PU" os_index="{}" {}/>)", cpu, sets(1U << cpu, 1U << node));
      }
      if (node == 0) {
        text += fmt::format(
            R"(<object type="PCIDev" pci_busid="{}" pci_type="0302 [10de:2330] [10de:16c1] a1"/>)", kGpu);
      }
      return text + "</object>";
    };
    const std::string xml = fmt::format(
        R"(<topology version="2.0"><object type="Machine" os_index="0" {} allowed_cpuset="{:#x}" )"
        R"(allowed_nodeset="0x3">{}{}</object></topology>)",
        sets(near | far, 3), (near | far) & allowed, package(1, far), package(0, near));
    file_.emplace("HWLOC_XMLFILE", folder_.write("host.xml", xml));
  }

  const Cpus all_ = cpus_of_thread();
  int near_ = 0, far_ = 0;
  TemporaryFolder folder_;
  Variable is_real_{"HWLOC_THISSYSTEM", "1"};
  std::optional<Variable> file_;
  Outcome reporter_;
};

// A strict policy would have the job swap or die once the node is full.
TEST_F(TwoNodes, AJobRunsOnItsGpusNodeAndOnlyPrefersItsMemory) {
  Job job = reference_job("qwen3");
  job.device = DeviceChoice::cuda_emulated;
  job.threads.reset();
  {
    Ranks ranks(nullptr, reporter_);
    const RankDevice device(job, Purpose::train, {}, ranks);
    EXPECT_EQ(std::async(std::launch::async, cpus_of_thread).get(), Cpus{near_});
    EXPECT_TRUE(std::async(std::launch::async, prefers_a_node).get());
    EXPECT_EQ(device.threads(), 1);
    EXPECT_TRUE(mentions(reporter_.facts["numa"], {"node 0", fmt::format("CPUs {};", near_)}));
  }
  EXPECT_EQ(cpus_of_thread(), all_);
  EXPECT_EQ(memory_policy(), MPOL_DEFAULT);
}

TEST_F(TwoNodes, ALaunchersCpusStay) {
  bind_thread({far_});
  const NumaBinding binding(kGpu, 1, reporter_);
  EXPECT_EQ(cpus_of_thread(), Cpus{far_});
  EXPECT_EQ(memory_policy(), MPOL_DEFAULT);
  EXPECT_TRUE(mentions(reporter_.notices.at(0), {"another NUMA node", "--bind-to none"}));
}

TEST_F(TwoNodes, ALaunchersCpusStayThoughTheySpanBothNodes) {
  show_host(1U << near_ | 1U << 31, 1U << far_);
  bind_thread({far_, near_});
  const NumaBinding binding(kGpu, 1, reporter_);
  EXPECT_EQ(cpus_of_thread(), (Cpus{far_, near_}));
  EXPECT_TRUE(prefers_a_node());
}

TEST_F(TwoNodes, ALaunchersMemoryPolicyStays) {
  const uint64_t nodes = 1;
  ASSERT_EQ(syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &nodes, 64), 0);
  const NumaBinding binding(kGpu, 1, reporter_);
  EXPECT_EQ(memory_policy(), MPOL_INTERLEAVE);
  EXPECT_EQ(cpus_of_thread(), Cpus{near_});
}

TEST_F(TwoNodes, AControlGroupWithoutTheGpusCpusIsNotLeft) {
  show_host(1U << near_, 1U << far_, 1U << far_);
  bind_thread({far_});
  const NumaBinding binding(kGpu, 1, reporter_);
  EXPECT_EQ(cpus_of_thread(), Cpus{far_});
}

// On a host that it knows to be another, hwloc only pretends to bind.
TEST_F(TwoNodes, AControlGroupsCpusOnTheNodeAreTakenUnlessTheyAreFew) {
  const Variable is_real("HWLOC_THISSYSTEM", "0");
  show_host(0xff00, 0x00ff, 0x0fff);
  EXPECT_TRUE(NumaBinding(kGpu, 1, reporter_).binds_threads());
  show_host(0xff00, 0x00ff, 0x01ff);
  EXPECT_FALSE(NumaBinding(kGpu, 1, reporter_).binds_threads());
}

TEST_F(TwoNodes, ThreadsThatOutnumberTheNodesCpusStayFree) {
  const NumaBinding binding(kGpu, 2, reporter_);
  EXPECT_EQ(cpus_of_thread(), all_);
  EXPECT_TRUE(prefers_a_node());
}

TEST_F(TwoNodes, AnUnknownGpuBindsNothing) {
  for (const char* address : {"0000:17:00.0", ""}) {
    const NumaBinding binding(address, 1, reporter_);
    EXPECT_EQ(cpus_of_thread(), all_);
    EXPECT_EQ(memory_policy(), MPOL_DEFAULT);
  }
}

// The CPU, which notes the bytes that its latest update worked on and skips the arithmetic.
class UpdateSpy : public Device {
 public:
  int64_t updated_bytes = 0;

  const DeviceInfo& info() const override { return cpu_->info(); }
  std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) override { return cpu_->allocate(tier, bytes); }
  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override { return cpu_->adopt(pages); }
  std::unique_ptr<Stream> create_stream(StreamKind /*kind*/) override {
    return std::make_unique<Noting>(updated_bytes);
  }
  std::unique_ptr<Event> create_event(Timing timing) override { return cpu_->create_event(timing); }
  int64_t scratch_bytes(const Op& /*op*/) override { return 0; }
  std::string describe_attention(const ops::AttentionShape& /*shape*/, DType /*dtype*/) override {
    return "";
  }
  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return cpu_->connect(std::move(group));
  }

 private:
  struct Noting : Stream {
    explicit Noting(int64_t& bytes) : bytes(bytes) {}
    void launch(const Op& op) override {
      const auto& update = std::get<ops::AdamW>(op);
      bytes = update.gradient.extent_bytes() + update.master.extent_bytes() + update.m.extent_bytes() +
              update.v.extent_bytes();
    }
    void set_scratch(std::span<std::byte> /*scratch*/) override {}
    void copy(const std::byte* /*from*/, std::byte* /*to*/, int64_t /*bytes*/) override {}
    void record(Event& /*event*/) override {}
    void wait(const Event& /*event*/) override {}
    void synchronize() override {}

    int64_t& bytes;
  };

  std::unique_ptr<Device> cpu_ = open_cpu_device({.threads = 1});
};

TEST(HostProbe, WorksOnMoreThanAllLastLevelCachesWithinItsRoom) {
  const Variable host("HWLOC_SYNTHETIC", "pack:2 l3:3(size=33554432) l2:2(size=1048576) pu:1");
  EXPECT_EQ(last_level_cache_bytes(), 192 << 20);
  Reporter reporter;
  Ranks ranks(nullptr, reporter);
  UpdateSpy device;
  planner::measure_memory_rate(device, ranks, 1e-4, INT64_MAX);
  EXPECT_EQ(device.updated_bytes, 768 << 20);
  planner::measure_memory_rate(device, ranks, 1e-4, 300 << 20);
  EXPECT_EQ(device.updated_bytes, 300 << 20);
}

}  // namespace
}  // namespace strata
