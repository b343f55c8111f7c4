#pragma once

// Expands a quantized weight a tile at a time, for the product that is about to pack it.

#include <cstdint>
#include <span>

#include "core/quantized.h"
#include "core/tensor.h"

namespace strata::cpu {

// Where a block of a quantized weight starts.
struct QuantizedBlock {
  QuantizedWeight weight;
  int64_t top = 0, left = 0;

  bool empty() const { return weight.empty(); }
  QuantizedBlock moved(int64_t down, int64_t across) const { return {weight, top + down, left + across}; }
};

// A tile's rows need room for this many more weights, since they are expanded in whole vectors.
constexpr int64_t kTileMargin = 32;

// Expands the block's first room.rows x `columns` weights into `room`, in its dtype, and says where they lie.
ConstTensor dequantize(const QuantizedBlock& block, int64_t columns, const Tensor& room);

// The bytes from the codes of the block's first row to the end of those of its last.
std::span<const std::byte> codes_of(const QuantizedBlock& block, int64_t rows);

}  // namespace strata::cpu
