#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace strata::data {

inline constexpr int64_t kMostPackedItems = int64_t{1} << 16;

// Indexes of items.
using Bin = std::vector<uint16_t>;

// Puts items into few bins. No length is above `capacity`, and an item of length 0 is left out. Each bin is
// in rising order, and the bins are in the order of their first items.
std::vector<Bin> pack_into_bins(std::span<const int32_t> lengths, int32_t capacity);

}  // namespace strata::data
