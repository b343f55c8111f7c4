#include "models/batch_layout.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace strata::models {

BatchLayout::Counts BatchLayout::write(std::span<const Sequence> sequences, std::span<const float> weights,
                                       std::byte* host, int64_t cached_tokens) const {
  auto* ids = start_of<int32_t>(kIds, host);
  auto* positions = start_of<int32_t>(kPositions, host);
  auto* targets = start_of<int32_t>(kTargets, host);
  auto* own_weights = start_of<float>(kWeights, host);
  auto* offsets = start_of<int32_t>(kOffsets, host);

  Counts counts;
  offsets[0] = 0;
  const auto first_position = [&](int64_t length) {
    return static_cast<int32_t>(length > longest_short_document_ ? shape_.sequence_length : 0);
  };
  const auto end_document = [&](int64_t length) {
    std::iota(positions + counts.tokens, positions + counts.tokens + length, first_position(length));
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

  if (cached_tokens > 0)
    positions[0] = first_position(cached_tokens + 1) + static_cast<int32_t>(cached_tokens);
  const int64_t granule = cached_tokens > 0 ? 1 : usual_granule();
  const int64_t all = padded(counts.tokens, granule);
  std::fill(ids + counts.tokens, ids + all, 0);
  std::fill(std::copy_n(weights.begin(), weights.empty() ? 0 : counts.tokens, own_weights), own_weights + all,
            0.0F);
  std::fill(targets + counts.tokens, targets + all, kNoTarget);
  while (counts.tokens < all) end_document(std::min(all - counts.tokens, shape_.sequence_length));
  counts.scored_rows = compact_targets(all, granule, host);
  return counts;
}

// Never 0: without a single target, the head must still write its gradients and join its collectives.
int64_t BatchLayout::padded(int64_t count, int64_t granule) const {
  return std::clamp(round_up(count, granule), shape_.token_multiple, shape_.tokens);
}

int64_t BatchLayout::compact_targets(int64_t tokens, int64_t granule, std::byte* host) const {
  auto* targets = start_of<int32_t>(kTargets, host);
  auto* weights = start_of<float>(kWeights, host);
  auto* token_of_row = start_of<int32_t>(kTokenOfRow, host);
  auto* row_of_token = start_of<int32_t>(kRowOfToken, host);

  // Compacting costs the head two passes over its input, which skipping a sixteenth of the rows repays.
  const int64_t rows = padded(tokens - std::count(targets, targets + tokens, kNoTarget), granule);
  if (tokens - rows < divide_up(tokens, 16)) return tokens;

  int32_t row = 0;
  for (int32_t token = 0; token < tokens; ++token) {
    row_of_token[token] = -1;
    if (targets[token] == kNoTarget) continue;
    targets[row] = targets[token];
    weights[row] = weights[token];
    token_of_row[row] = token;
    row_of_token[token] = row++;
  }
  std::fill(targets + row, targets + rows, kNoTarget);
  std::fill(weights + row, weights + rows, 0.0F);
  std::fill(token_of_row + row, token_of_row + rows, -1);
  return rows;
}

Batch BatchLayout::view(const Counts& counts, const std::byte* device, const std::byte* host) const {
  const auto vector = [&](Part part, int64_t count, DType dtype = DType::i32) {
    return ConstTensor::vector(start_of<const std::byte>(part, device), dtype, count);
  };
  const bool compacted = counts.scored_rows < counts.tokens;
  return {.ids = vector(kIds, counts.tokens),
          .positions = vector(kPositions, counts.tokens),
          .targets = vector(kTargets, counts.scored_rows),
          .weights = vector(kWeights, counts.scored_rows, DType::f32),
          .documents = {.offsets = vector(kOffsets, counts.documents + 1),
                        .host_offsets = host == nullptr ? nullptr : start_of<const int32_t>(kOffsets, host),
                        .max_length = shape_.sequence_length},
          .real_tokens = counts.real_tokens,
          .token_of_row = vector(kTokenOfRow, compacted ? counts.scored_rows : 0),
          .row_of_token = vector(kRowOfToken, compacted ? counts.tokens : 0)};
}

}  // namespace strata::models
