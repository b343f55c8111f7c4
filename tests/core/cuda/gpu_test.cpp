// The conformance suite on a real GPU. A machine without NVIDIA's driver skips it.

#include <array>

#include "core/conformance/conformance.h"
#include "core/cuda/plugin_loader.h"
#include "tests/support.h"

namespace strata {
namespace {

using conformance::Depth;

struct Trial {
  conformance::Case conformance_case;
  CudaAttention attention;
  int64_t needed_bytes;
};

void PrintTo(const Trial& trial, std::ostream* out) {
  constexpr std::array kSuffixes = {"_fastest", "", "_portable", "_tiled"};
  *out << trial.conformance_case.name << kSuffixes.at(static_cast<size_t>(trial.attention));
}

// The cases of attention and of the grouped products run on each of their implementations.
auto trials_of(const std::vector<conformance::Case>& cases, int64_t needed_bytes = 0) {
  std::vector<Trial> trials;
  for (const conformance::Case& each : cases) {
    trials.push_back({each, CudaAttention::fused, needed_bytes});
    if (each.name.starts_with("grouped") && each.name.ends_with("bf16"))
      trials.push_back({each, CudaAttention::portable, needed_bytes});
    if (each.remedy != conformance::Remedy::other_attention || !each.name.ends_with("bf16")) continue;
    for (const CudaAttention other : {CudaAttention::fastest, CudaAttention::portable, CudaAttention::tiled})
      trials.push_back({each, other, needed_bytes});
  }
  return testing::ValuesIn(trials);
}

class Gpu : public testing::TestWithParam<Trial> {
 protected:
  void SetUp() override {
    if (!has_nvidia_driver()) GTEST_SKIP() << "This machine has no NVIDIA driver.";
  }
};

TEST_P(Gpu, Conforms) {
  const std::unique_ptr<Device> device = open_cuda_device({.attention = GetParam().attention});
  if (device->info().total_bytes < GetParam().needed_bytes) GTEST_SKIP() << "This GPU has too little memory.";
  EXPECT_EQ(conformance::run_case(*device, GetParam().conformance_case), "");
}

INSTANTIATE_TEST_SUITE_P(Streams, Gpu, trials_of(conformance::stream_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Full, Gpu, trials_of(conformance::kernel_cases(Depth::full)),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(ManyTiles, Gpu, trials_of(conformance::many_tile_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Large, Gpu, trials_of(conformance::kernel_cases(Depth::large), int64_t{38} << 30),
                         testing::PrintToStringParamName());

class GpuMemory : public Gpu {};

TEST_F(GpuMemory, WorksOnAfterRefusingAnAllocation) {
  const std::unique_ptr<Device> device = open_cuda_device({.attention = CudaAttention::fused});
  try {
    device->allocate(Tier::device, 2 * device->info().total_bytes);
    ADD_FAILURE() << "The allocation succeeded.";
  } catch (const std::exception& error) {
    EXPECT_TRUE(mentions(error.what(), {"no room", "are free"}));
  }
  EXPECT_TRUE(conformance::run_cases(*device, conformance::kernel_cases(Depth::quick)).empty());
}

}  // namespace
}  // namespace strata
