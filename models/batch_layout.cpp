#include "models/batch_layout.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace strata::models {

BatchLayout::Counts BatchLayout::write(std::span<const Sequence> sequences, std::span<const float> weights,
                                       std::byte* host, int64_t cached_tokens) const {
  auto* ids = reinterpret_cast<int32_t*>(host);
  int32_t* positions = ids + shape_.tokens;
  int32_t* targets = positions + shape_.tokens;
  auto* own_weights = reinterpret_cast<float*>(targets + shape_.tokens);
  int32_t* offsets = targets + 2 * shape_.tokens;

  Counts counts;
  offsets[0] = 0;
  const auto end_document = [&](int64_t length) {
    std::iota(positions + counts.tokens, positions + counts.tokens + length, 0);
    counts.tokens += length;
    offsets[++counts.documents] = static_cast<int32_t>(counts.tokens);
  };
  for (const Sequence& sequence : sequences) {
    STRATA_CHECK(counts.tokens + static_cast<int64_t>(sequence.tokens.size()) <= shape_.tokens);
    std::copy(sequence.tokens.begin(), sequence.tokens.end(), ids + counts.tokens);
    std::copy(sequence.targets.begin(), sequence.targets.end(), targets + counts.tokens);
    for (const int32_t length : sequence.lengths) end_document(length);
  }
  counts.real_tokens = counts.tokens;

  if (cached_tokens > 0) positions[0] = static_cast<int32_t>(cached_tokens);
  const int64_t granule =
      cached_tokens > 0 ? 1 : round_up(divide_up(shape_.tokens, 32), shape_.token_multiple);
  const int64_t padded = std::clamp(round_up(counts.tokens, granule), shape_.token_multiple, shape_.tokens);
  std::fill(ids + counts.tokens, ids + padded, 0);
  std::fill(std::copy_n(weights.begin(), weights.empty() ? 0 : counts.tokens, own_weights),
            own_weights + padded, 0.0F);
  std::fill(targets + counts.tokens, targets + padded, kNoTarget);
  while (counts.tokens < padded) end_document(std::min(padded - counts.tokens, shape_.sequence_length));
  return counts;
}

Batch BatchLayout::view(const Counts& counts, const std::byte* device, const std::byte* host) const {
  const int64_t part_bytes = shape_.tokens * size_of(DType::i32);
  const auto part = [&](int index, int64_t count) {
    return ConstTensor::vector(device + index * part_bytes, DType::i32, count);
  };
  return {
      .ids = part(0, counts.tokens),
      .positions = part(1, counts.tokens),
      .targets = part(2, counts.tokens),
      .weights = ConstTensor::vector(device + 3 * part_bytes, DType::f32, counts.tokens),
      .documents = {.offsets = part(4, counts.documents + 1),
                    .host_offsets =
                        host == nullptr ? nullptr : reinterpret_cast<const int32_t*>(host + 4 * part_bytes),
                    .max_length = shape_.sequence_length},
      .real_tokens = counts.real_tokens};
}

}  // namespace strata::models
