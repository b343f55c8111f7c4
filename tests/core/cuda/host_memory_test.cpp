// What offloading needs of a CUDA device's host tier. Built twice: for a real GPU, and for the emulator.

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <future>

#include "core/cpu/kernels.h"
#include "core/cuda/plugin_loader.h"
#include "core/random.h"
#include "offload/store.h"
#include "tests/support.h"

#ifdef STRATA_TEST_ON_EMULATOR
#include "tests/emulator/emulator.h"
#endif

namespace strata {
namespace {

class HostMemory : public testing::Test {
 protected:
  void SetUp() override {
#ifdef STRATA_TEST_ON_EMULATOR
    emulator::reset();
    device_ = open_cuda_device({.emulated = true, .reporter = &reporter_});
#else
    if (!has_nvidia_driver()) GTEST_SKIP() << "This machine has no NVIDIA driver.";
    device_ = open_cuda_device({.attention = CudaAttention::fused, .reporter = &reporter_});
#endif
  }

  // A notice would say that the memory is not pinned.
  void TearDown() override {
    EXPECT_EQ(reporter_.notices, std::vector<std::string>{});
  }

  RecordingReporter reporter_;
  std::unique_ptr<Device> device_;
};

int64_t resident_bytes() {
  int64_t mapped_pages = 0, pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

// Any bit pattern may come up, so there are subnormal numbers, infinities and NaN.
void fill_randomly(std::span<std::byte> bytes, uint64_t key) {
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(random_bits(key, i));
}

TEST_F(HostMemory, APoolTakesNoMoreThanItsSize) {
  constexpr int64_t kTenthGib = (int64_t{1} << 30) / 10;
  const int64_t before = resident_bytes();
  const std::unique_ptr<Arena> arena = device_->allocate(Tier::host, 11 * kTenthGib);
  ASSERT_EQ(std::ssize(arena->bytes()), 11 * kTenthGib);
  for (size_t i = 0; i < arena->bytes().size(); i += 4096) arena->bytes()[i] = std::byte{1};
  EXPECT_GT(resident_bytes() - before, 10 * kTenthGib);
  EXPECT_LT(resident_bytes() - before, 12 * kTenthGib);
}

// Host memory is pinned in pieces that end at multiples of 1 GiB. The copy within the host meets a border at
// each end, at different places.
TEST_F(HostMemory, CopiesCrossTheBordersOfItsPieces) {
  constexpr int64_t kGib = int64_t{1} << 30, kBytes = 70001;
  const auto host = device_->allocate(Tier::host, 2 * kGib + 4 * kBytes),
             gpu = device_->allocate(Tier::device, kBytes);
  std::byte* border = host->bytes().data() + kBytes;
  border += -reinterpret_cast<uintptr_t>(border) % kGib;
  const std::span first(border - 1000, kBytes), second(border + kGib - 50003, kBytes);
  std::vector<std::byte> expected(kBytes);
  fill_randomly(expected, 1);
  std::ranges::copy(expected, first.begin());

  const auto stream = device_->create_stream(StreamKind::compute);
  stream->copy(first.data(), second.data(), kBytes);
  stream->copy(second.data(), gpu->bytes().data(), kBytes);
  stream->synchronize();
  std::ranges::fill(first, std::byte{0});
  stream->copy(gpu->bytes().data(), first.data(), kBytes);
  stream->synchronize();
  EXPECT_TRUE(std::ranges::equal(first, expected));
}

// Device, pinned memory, disk, other pinned memory, device. A worker waits for the copy and does the I/O.
TEST_F(HostMemory, ServesDirectDiskTransfers) {
  constexpr int64_t kRoom = 4 << 20, kBytes = (3 << 20) + 4097;
  const TemporaryFolder folder;
  const auto host = device_->allocate(Tier::host, 4 * kRoom),
             gpu = device_->allocate(Tier::device, 2 * kRoom);
  const auto part = [&](int64_t index) { return host->bytes().subspan(index * kRoom, kBytes); };
  const auto stream = device_->create_stream(StreamKind::compute);
  const auto arrived = device_->create_event(Timing::untimed);
  bool direct = true;
  for (const IoEngine engine : kIoEngines) {
    RecordingReporter fallbacks;
    Store store({.folders = {folder.path()}, .engine = engine, .bytes = kRoom}, fallbacks);
    direct = direct && mentions(store.describe(), {"direct I/O"});
    const auto channel = store.open_channel();
    fill_randomly(part(0), static_cast<uint64_t>(engine));
    stream->copy(part(0).data(), gpu->bytes().data(), kBytes);
    stream->copy(gpu->bytes().data(), part(1).data(), kBytes);
    stream->record(*arrived);
    std::async(std::launch::async, [&] {
      arrived->synchronize();
      channel->write({{Extent{0, part(1)}}});
      channel->read({{Extent{0, part(2)}}});
    }).get();
    stream->copy(part(2).data(), gpu->bytes().data() + kRoom, kBytes);
    stream->copy(gpu->bytes().data() + kRoom, part(3).data(), kBytes);
    stream->synchronize();
    EXPECT_EQ(std::memcmp(part(0).data(), part(3).data(), kBytes), 0) << store.describe();
  }
  if (!direct) GTEST_SKIP() << "Only buffered I/O was tried. Set TMPDIR to a folder that allows direct I/O.";
}

// Both sides update the same state for some steps, at the same time. Only bf16 fixes the bits of a NaN.
TEST_F(HostMemory, AWorkerUpdatesItToTheSameBitsAsTheDevice) {
  constexpr int64_t kCount = 70003, kRoom = round_up(4 * kCount, 256), kBytes = 5 * kRoom;
  const auto host = device_->allocate(Tier::host, 3 * kBytes), gpu = device_->allocate(Tier::device, kBytes);
  std::byte* const initial = host->bytes().data();
  std::byte* const on_host = initial + kBytes;
  std::byte* const from_device = on_host + kBytes;
  const auto stream = device_->create_stream(StreamKind::compute);
  const auto arrived = device_->create_event(Timing::untimed);
  cpu::Kernels kernels(2, cpu::Bf16Products::widened);

  for (int mix = 0; mix < 8; ++mix) {
    const auto dtype = [&](int bit) { return (mix >> bit) % 2 == 0 ? DType::f32 : DType::bf16; };
    const auto update = [&](std::byte* state, uint64_t step) {
      const auto slab = [&](int64_t index, DType type) {
        return Tensor::vector(state + index * kRoom, type, kCount);
      };
      return ops::AdamW{.coefficients = {0.7F, 0.1F, 0.999F, 0.001F, 0.99F, 1e-3F, 2.65F, 1e-8F},
                        .decayed_elements = kCount / 2,
                        .rounding_key = step,
                        .first_element = (int64_t{1} << 32) - 40000,
                        .gradient = slab(0, dtype(0)),
                        .master = slab(1, dtype(1)),
                        .m = slab(2, dtype(2)),
                        .v = slab(3, dtype(2)),
                        .working = dtype(1) == DType::f32 ? slab(4, DType::bf16) : Tensor{}};
    };
    fill_randomly({initial, kBytes}, mix);
    stream->copy(initial, gpu->bytes().data(), kBytes);
    stream->copy(gpu->bytes().data(), on_host, kBytes);
    stream->record(*arrived);
    auto worker = std::async(std::launch::async, [&] {
      arrived->synchronize();
      for (const uint64_t step : {1, 2}) kernels.run(update(on_host, step), {});
    });
    for (const uint64_t step : {1, 2}) stream->launch(update(gpu->bytes().data(), step));
    stream->copy(gpu->bytes().data(), from_device, kBytes);
    stream->synchronize();
    worker.get();

    for (std::byte* state : {on_host, from_device}) {
      const ops::AdamW op = update(state, 0);
      for (const Tensor& tensor : {op.master, op.m, op.v}) {
        if (tensor.dtype != DType::f32) continue;
        std::replace_if(
            tensor.as<float>(), tensor.as<float>() + kCount, [](float x) { return std::isnan(x); }, NAN);
      }
    }
    EXPECT_NE(std::memcmp(on_host, initial, kBytes), 0);
    EXPECT_EQ(std::memcmp(on_host, from_device, kBytes), 0) << "mix " << mix;
  }
}

}  // namespace
}  // namespace strata
