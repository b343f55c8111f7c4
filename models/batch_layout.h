#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/sequence.h"
#include "models/unit.h"

namespace strata::models {

// How a micro-batch lies in its buffer, on the host and on the device: the vectors of Batch, each with room
// for the most tokens, and then the documents' offsets.
class BatchLayout {
 public:
  struct Counts {
    int64_t real_tokens = 0;
    int64_t tokens = 0;  // padding included
    int64_t documents = 0;
    int64_t scored_rows = 0;  // by the head, padding included
  };

  // See Model::longest_short_document.
  explicit BatchLayout(const BatchShape& shape, int64_t longest_short_document = INT64_MAX)
      : shape_(shape), longest_short_document_(longest_short_document) {}

  int64_t bytes() const { return (kOffsets * shape_.tokens + shape_.tokens + 1) * size_of(DType::i32); }

  // Pads to one of at most 32 sizes, so that back ends can keep a plan for each. Padding forms documents of
  // its own and has no targets, so it changes no result. Without sequences there is only padding. A token
  // that follows `cached_tokens` others has that position, and as little padding as there can be. `weights`
  // start with those of these tokens, or are empty. The scored rows have one of the same sizes.
  Counts write(std::span<const Sequence> sequences, std::span<const float> weights, std::byte* host,
               int64_t cached_tokens = 0) const;

  // How many tokens `write` makes of so many real ones.
  int64_t padded_tokens(int64_t real_tokens) const { return padded(real_tokens, usual_granule()); }

  Batch view(const Counts& counts, const std::byte* device, const std::byte* host) const;

 private:
  enum Part : uint8_t { kIds, kPositions, kTargets, kWeights, kTokenOfRow, kRowOfToken, kOffsets };

  template <typename T, typename Byte>
  T* start_of(Part part, Byte* buffer) const {
    return reinterpret_cast<T*>(buffer + part * shape_.tokens * size_of(DType::i32));
  }

  int64_t usual_granule() const { return round_up(divide_up(shape_.tokens, 32), shape_.token_multiple); }
  int64_t padded(int64_t count, int64_t granule) const;

  // Moves the targets and their weights to the front, unless that saves too little. Gives the scored rows.
  int64_t compact_targets(int64_t tokens, int64_t granule, std::byte* host) const;

  BatchShape shape_;
  int64_t longest_short_document_;
};

}  // namespace strata::models
