#pragma once

#include <cstdint>
#include <vector>

#include "data/dataset.h"

namespace strata {

struct SamplerOptions {
  int64_t sequence_length = 0;
  bool shuffle = true;
  bool packing = true;
  uint64_t seed = 0;
};

// At most sequence_length tokens, from one or more documents that must not see each other. Never padded.
struct Sequence {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // what each token should predict, or -100
  std::vector<int32_t> lengths;  // of each document, or piece of one; they add up to tokens.size()
};

// The order of training. A sample is a function of the seed and its number, and each epoch has every token
// once. Keeps a reference to the dataset.
class Sampler {
 public:
  Sampler(const Dataset& dataset, const SamplerOptions& options);

  int64_t sequences_per_epoch() const;

  // Numbers run on into further epochs. Reuses the capacity of `sequence`, and allocates nothing else.
  void read(int64_t sample_number, Sequence& sequence) const;

 private:
  struct Position {
    int64_t document = 0;
    int64_t offset = 0;
  };
  class Packer;

  // Documents are packed once, in file order; shuffling orders the sequences. A sequence is found by packing
  // on from the nearest bookmark.
  static constexpr int64_t kSequencesPerBookmark = 64;

  const Dataset& dataset_;
  SamplerOptions options_;
  std::vector<Position> bookmarks_;
  int64_t sequences_per_epoch_ = 0;
};

}  // namespace strata
