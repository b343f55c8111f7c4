#include <gtest/gtest.h>

#include "core/conformance/conformance.h"
#include "core/cpu/cpu_device.h"

namespace strata {
namespace {

void expect_conforms(const CpuOptions& options, const std::vector<conformance::Case>& cases) {
  const auto device = open_cpu_device(options);
  ASSERT_FALSE(cases.empty());
  for (const auto& test_case : cases)
    EXPECT_EQ(conformance::run_case(*device, test_case), "") << test_case.name;
}

class EveryInstructionSet : public testing::TestWithParam<std::string> {
  void SetUp() override { select_cpu_instruction_set(GetParam()); }
  void TearDown() override { select_cpu_instruction_set(""); }
};

TEST_P(EveryInstructionSet, Conforms) {
  expect_conforms({.threads = 3, .native_bf16 = false}, conformance::kernel_cases(conformance::Depth::full));
}

INSTANTIATE_TEST_SUITE_P(Cpu, EveryInstructionSet, testing::ValuesIn(cpu_instruction_sets()));

TEST(CpuKernels, ConformWithNativeProducts) {
  expect_conforms({.threads = 3, .native_bf16 = true}, conformance::kernel_cases(conformance::Depth::full));
}

TEST(CpuStreams, Conform) {
  expect_conforms({.threads = 1}, conformance::stream_cases());
  expect_conforms({.threads = 1, .disturbance_seed = 1}, conformance::stream_cases());
}

}  // namespace
}  // namespace strata
