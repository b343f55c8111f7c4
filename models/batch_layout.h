#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/sequence.h"
#include "models/unit.h"

namespace strata::models {

// How a micro-batch lies in its buffer, on the host and on the device: ids, positions, targets and weights,
// each with room for the most tokens, and then the documents' offsets.
class BatchLayout {
 public:
  struct Counts {
    int64_t real_tokens = 0;
    int64_t tokens = 0;  // padding included
    int64_t documents = 0;
  };

  explicit BatchLayout(const BatchShape& shape) : shape_(shape) {}

  int64_t bytes() const { return (5 * shape_.tokens + 1) * size_of(DType::i32); }

  // Pads to one of at most 32 sizes, so that back ends can keep a plan for each. Padding forms documents of
  // its own and has no targets, so it changes no result. Without sequences there is only padding. A token
  // that follows `cached_tokens` others has that position, and as little padding as there can be. `weights`
  // start with those of these tokens, or are empty.
  Counts write(std::span<const Sequence> sequences, std::span<const float> weights, std::byte* host,
               int64_t cached_tokens = 0) const;

  Batch view(const Counts& counts, const std::byte* device, const std::byte* host) const;

 private:
  BatchShape shape_;
};

}  // namespace strata::models
