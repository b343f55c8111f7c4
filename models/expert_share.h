#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "core/tensor.h"

namespace strata::models {

// One replica's place among those that divide each layer's experts. The default has them all.
struct ExpertShare {
  int index = 0;
  int degree = 1;
  std::vector<int64_t> ratios;  // for each replica; empty: even

  // For each layer that has experts, their numbers in the order in which they are dealt. Empty: as they are.
  std::vector<std::vector<int32_t>> order;

  // That replica's run of so many experts, in that order.
  Range of(int64_t experts, int replica) const {
    const bool even = ratios.empty();
    const int64_t own = even ? 1 : ratios[replica],
                  all = even ? degree : std::reduce(ratios.begin(), ratios.end());
    const int64_t before = even ? replica : std::reduce(ratios.begin(), ratios.begin() + replica);
    const auto cut = [&](int64_t ratio) { return (2 * experts * ratio + all) / (2 * all); };
    return {cut(before), cut(before + own) - cut(before)};
  }

  // With even ratios every replica has room for the longest run, so that all have the same shapes.
  int64_t room_for(int64_t experts, int replica) const {
    return ratios.empty() ? divide_up(experts, degree) : of(experts, replica).count;
  }

  auto operator<=>(const ExpertShare&) const = default;
};

}  // namespace strata::models
