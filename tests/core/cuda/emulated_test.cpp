#include <sys/mman.h>

#include "core/conformance/conformance.h"
#include "core/cuda/plugin_loader.h"
#include "core/cuda/requirements.h"
#include "core/error.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace strata {
namespace {

using conformance::Depth;

std::unique_ptr<Device> fresh_device(uint64_t seed = 0) {
  emulator::reset({.seed = seed});
  return open_cuda_device({.emulated = true});
}

// A fault fails every later call, so each case gets a device of its own.
void expect_pass(const std::vector<conformance::Case>& cases, uint64_t seed) {
  for (const conformance::Case& each : cases) {
    EXPECT_EQ(conformance::run_case(*fresh_device(seed), each), "") << each.name << ", seed " << seed;
  }
}

std::string failure_of(Device& device, Tier tier, int64_t bytes) {
  try {
    device.allocate(tier, bytes);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(EmulatedCuda, KernelsConform) {
  expect_pass(conformance::kernel_cases(Depth::full), 0);
}

TEST(EmulatedCuda, KernelsConformInRandomOrder) {
  expect_pass(conformance::kernel_cases(Depth::quick), 1);
}

// The cases above reach it in bf16 only with shapes that the fused attention does not take.
TEST(EmulatedCuda, TiledAttentionConforms) {
  emulator::reset();
  const std::unique_ptr<Device> device =
      open_cuda_device({.emulated = true, .attention = CudaAttention::tiled});
  for (const conformance::Case& each : conformance::kernel_cases(Depth::full)) {
    if (each.remedy != conformance::Remedy::other_attention || !each.name.ends_with("bf16")) continue;
    EXPECT_EQ(conformance::run_case(*device, each), "") << each.name;
  }
}

TEST(EmulatedCuda, DeltaRuleNeedsNoTensorCoresAfterItsRemedy) {
  std::vector<conformance::Case> cases = conformance::kernel_cases(Depth::quick);
  std::erase_if(cases, [](const conformance::Case& each) { return !each.name.starts_with("gated_delta"); });
  emulator::reset({.faulty_tensor_cores = true});
  const auto failures = conformance::run_cases(*open_cuda_device({.emulated = true}), cases);
  EXPECT_EQ(failures.size(), 2);  // heads of 128 in bf16, in each direction
  for (const conformance::Failure& failure : failures)
    EXPECT_EQ(failure.remedy, conformance::Remedy::unfused_products);
  EXPECT_TRUE(
      conformance::run_cases(*open_cuda_device({.emulated = true, .fuses_products = false}), cases).empty());
}

TEST(EmulatedCuda, StreamsConform) {
  for (const uint64_t seed : {0, 1, 2}) expect_pass(conformance::stream_cases(), seed);
}

TEST(EmulatedCuda, GoesOnUnpinnedWithOneNotice) {
  emulator::reset({.pinnable_bytes = 0});
  RecordingReporter reporter;
  const std::unique_ptr<Device> device = open_cuda_device({.emulated = true, .reporter = &reporter});
  device->allocate(Tier::host, 3 << 20);
  EXPECT_TRUE(conformance::run_cases(*device, conformance::stream_cases()).empty());
  EXPECT_TRUE(conformance::run_cases(*device, conformance::kernel_cases(Depth::quick)).empty());
  ASSERT_EQ(reporter.notices.size(), 1);
  EXPECT_TRUE(mentions(reporter.notices[0], {"3.00 MiB", "cannot be pinned", "goes on", "memory.host"}));
}

// The emulator does not touch what it pins, so these pages take no memory.
class UntouchedPages : public testing::Test {
 protected:
  static constexpr size_t kBytes = size_t{513} << 30;

  void SetUp() override {
    start_ = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(start_, MAP_FAILED);
  }
  void TearDown() override { munmap(start_, kBytes); }

  std::span<std::byte> pages() const { return {static_cast<std::byte*>(start_), kBytes}; }

  void* start_ = nullptr;
};

TEST_F(UntouchedPages, ArePinnedBeyondWhatOneCallTakes) {
  const std::unique_ptr<Device> device = fresh_device();
  EXPECT_EQ(cudaHostRegister(start_, kBytes, cudaHostRegisterPortable), cudaErrorMemoryAllocation);
  cudaHostUnregister(start_);
  EXPECT_NO_THROW(device->adopt(pages()));
}

TEST_F(UntouchedPages, AreAllUnpinnedIfSomeAreRefused) {
  const std::unique_ptr<Device> device = fresh_device();
  emulator::reset({.pinnable_bytes = int64_t{5} << 30});
  EXPECT_TRUE(fails([&] { device->adopt(pages()); }, {"513.0 GiB", "cannot be pinned", "parallel.schedule"}));
  emulator::reset();
  EXPECT_NO_THROW(device->adopt(pages()));
}

TEST(EmulatedCuda, WorksOnAfterRefusingAnAllocation) {
  const std::unique_ptr<Device> device = fresh_device();
  EXPECT_TRUE(mentions(failure_of(*device, Tier::device, int64_t{1} << 50), {"no room", "are free"}));
  EXPECT_TRUE(mentions(failure_of(*device, Tier::host, int64_t{1} << 60), {"cannot be allocated"}));

  const std::unique_ptr<Arena> arena = device->allocate(Tier::device, 8);
  const std::unique_ptr<Stream> stream = device->create_stream(StreamKind::compute);
  const Tensor values = Tensor::vector(arena->bytes().data(), DType::f32, 2);
  EXPECT_NO_THROW(stream->launch(ops::Convert{values.slice_columns(0, 1), values.slice_columns(1, 1)}));
}

TEST(CudaRequirements, TellDriverFaultsApart) {
  const auto says = [](const cuda::DriverReport& report, std::initializer_list<std::string_view> parts) {
    return refused([&] { cuda::choose_gpu(report, 0); }, parts);
  };
  EXPECT_TRUE(says({.status = cudaErrorInsufficientDriver}, {"No NVIDIA driver"}));
  EXPECT_TRUE(says({.status = cudaErrorInsufficientDriver, .driver_version = 12040, .runtime_version = 13000},
                   {"too old", "CUDA 12.4", "CUDA 13.0"}));
  EXPECT_TRUE(says({.status = cudaErrorStubLibrary}, {"stub", "LD_LIBRARY_PATH"}));
  EXPECT_TRUE(
      says({.status = cudaErrorNoDevice, .driver_version = 13000}, {"no GPU", "CUDA_VISIBLE_DEVICES"}));
  EXPECT_TRUE(
      says({.status = cudaErrorSystemDriverMismatch, .status_text = "mismatch"}, {"mismatch", "nvidia-smi"}));
}

TEST(CudaRequirements, GiveEachRankItsGpu) {
  EXPECT_EQ(cuda::choose_gpu({.gpus = 8}, 5), 5);
  EXPECT_EQ(cuda::choose_gpu({.gpus = 1}, 5), 0);
  EXPECT_TRUE(refused([] { cuda::choose_gpu({.gpus = 2}, 3); }, {"2 GPUs", "4 ranks"}));
}

TEST(CudaRequirements, RefuseGpusWithoutKernels) {
  EXPECT_NO_THROW(cuda::require_supported_gpu("A100", 80));
  EXPECT_TRUE(refused([] { cuda::require_supported_gpu("Tesla T4", 75); }, {"Tesla T4", "7.5", "8.0"}));
  EXPECT_NO_THROW(cuda::require_kernels_for_gpu("A100", 80, cudaSuccess));
  EXPECT_TRUE(refused([] { cuda::require_kernels_for_gpu("A100", 80, cudaErrorNoKernelImageForDevice); },
                      {"A100", "-DSTRATA_CUDA_ARCHITECTURE=80"}));
}

}  // namespace
}  // namespace strata
