#include "models/random_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/parallel_for.h"
#include "core/random.h"
#include "core/tensor.h"

namespace strata::models {

void draw_weights(const Parameter& parameter, uint64_t seed, int64_t first, std::span<float> values,
                  int threads) {
  const Initializer initializer = parameter.initializer;
  if (initializer.deviation == 0) return std::fill(values.begin(), values.end(), initializer.mean);

  // Box-Muller: 64 random bits give the two elements of a pair.
  const uint64_t key = random_key(seed, parameter.name);
  const int64_t end = first + static_cast<int64_t>(values.size());
  constexpr int64_t kPairsPerTask = 4096;  // enough to be worth starting a thread
  const int64_t first_pair = first / 2, end_pair = (end + 1) / 2;
  parallel_for(divide_up(end_pair - first_pair, kPairsPerTask), threads, [=](int64_t task) {
    const int64_t start = first_pair + task * kPairsPerTask, stop = std::min(start + kPairsPerTask, end_pair);
    for (int64_t pair = start; pair < stop; ++pair) {
      const uint64_t bits = random_bits(key, pair);
      const float uniform = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;  // in (0, 1]
      const float radius = initializer.deviation * std::sqrt(-2 * std::log(uniform));
      const float angle = static_cast<float>(bits & 0xffffffU) * (0x1p-23F * std::numbers::pi_v<float>);
      const float cosine = std::cos(angle), sine = std::sin(angle);
      if (2 * pair >= first) values[2 * pair - first] = initializer.mean + radius * cosine;
      if (2 * pair + 1 < end) values[2 * pair + 1 - first] = initializer.mean + radius * sine;
    }
  });
}

}  // namespace strata::models
