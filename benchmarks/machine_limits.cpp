// Prints, as one JSON line, what all cores reach in multiply-adds and in memory traffic. Each is the best of
// many short rounds. The slowest tenth of the multiply-adds' rounds shows what other users of the cores take.

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "benchmarks/harness.h"
#include "benchmarks/limit_loops.h"
#include "core/cpu/cpu_device.h"

namespace strata {
namespace {

// `work` gives the amount that it did. The fastest round comes last.
std::vector<double> rates_of(int rounds, const auto& work) {
  std::vector<double> rates;
  for (int round = 0; round < rounds; ++round) {
    double amount = 0;
    const double seconds = seconds_of([&] { amount = work(); });
    rates.push_back(amount / seconds);
  }
  std::sort(rates.begin(), rates.end());
  return rates;
}

void print_limits() {
  const int threads = usable_cores();
  const std::unique_ptr<Device> device = open_cpu_device({.threads = threads});
  const auto multiply_adds = [&](DType dtype) {
    const std::vector<double> rates = rates_of(300, [&] { return run_multiply_adds(dtype, threads); });
    return fmt::format(R"("{0}": {1:.0f}, "{0}_slow": {2:.0f})", name_of(dtype), rates.back(),
                       rates[rates.size() / 10]);
  };

  constexpr int64_t kElements = int64_t{1} << 26;
  const std::unique_ptr<Arena> arena = device->allocate(Tier::device, 2 * kElements * size_of(DType::f32));
  std::memset(arena->bytes().data(), 0, arena->bytes().size());
  auto* x = reinterpret_cast<float*>(arena->bytes().data());
  const double memory = rates_of(10, [&] {
                          add_arrays(x, x + kElements, kElements, threads);
                          return static_cast<double>(3 * kElements * size_of(DType::f32));
                        }).back();
  fmt::print(R"({{"device": "{}", "has_bf16": {}, {}, {}, "memory": {:.0f}}})"
             "\n",
             device->info().description, device->info().has_bf16, multiply_adds(DType::f32),
             multiply_adds(DType::bf16), memory);
}

}  // namespace
}  // namespace strata

int main() {
  return strata::exit_status_of(strata::print_limits);
}
