#include "data/sampler.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/ops.h"
#include "data/permutation.h"

namespace strata {

static_assert(kIgnoredLabel == kNoTarget, "labels become targets as they are");

// Deals the documents into sequences, from a position on.
class Sampler::Packer {
 public:
  Packer(const TokenCache& cache, const SamplerOptions& options, Position position)
      : cache_(cache), options_(options), position_(position) {}

  Position position() const { return position_; }
  bool is_done() const { return position_.document == cache_.counts().documents; }

  // Calls on_piece(document, offset, length) for each piece of the next sequence.
  template <typename OnPiece>
  void pack(const OnPiece& on_piece) {
    for (int64_t room = options_.sequence_length; room > 0 && !is_done();) {
      const DocumentExtent& document = current_document();
      const bool fits_a_sequence = document.length <= options_.sequence_length;
      if (document.keep_whole != 0 && fits_a_sequence && document.length > room) return;
      const int64_t length = std::min(room, document.length - position_.offset);
      on_piece(document, position_.offset, length);
      room -= length;
      position_.offset += length;
      if (position_.offset == document.length) position_ = {position_.document + 1, 0};
      if (!options_.packing) return;
    }
  }

  void skip() {
    pack([](const DocumentExtent& /*document*/, int64_t /*offset*/, int64_t /*length*/) {});
  }

 private:
  const DocumentExtent& current_document() {
    if (position_.document >= end_loaded_) {
      first_loaded_ = position_.document;
      end_loaded_ = std::min(first_loaded_ + std::ssize(loaded_), cache_.counts().documents);
      cache_.read_extents(first_loaded_, std::span(loaded_).first(end_loaded_ - first_loaded_));
    }
    return loaded_[position_.document - first_loaded_];
  }

  const TokenCache& cache_;
  const SamplerOptions& options_;
  Position position_;
  std::array<DocumentExtent, 256> loaded_{};
  int64_t first_loaded_ = 0;
  int64_t end_loaded_ = 0;
};

Sampler::Sampler(const Dataset& dataset, const SamplerOptions& options)
    : dataset_(dataset), options_(options) {
  STRATA_CHECK(options.sequence_length > 0);
  for (Packer packer(dataset.cache(), options_, {}); !packer.is_done(); packer.skip()) {
    if (sequences_per_epoch_++ % kSequencesPerBookmark == 0) bookmarks_.push_back(packer.position());
  }
}

int64_t Sampler::sequences_per_epoch() const {
  return sequences_per_epoch_;
}

void Sampler::read(int64_t sample_number, Sequence& sequence) const {
  STRATA_CHECK(sample_number >= 0);
  int64_t index = sample_number % sequences_per_epoch_;
  if (options_.shuffle) {
    const int64_t epoch = sample_number / sequences_per_epoch_;
    index =
        permute(index, sequences_per_epoch_, random_bits(random_key(options_.seed, "sample order"), epoch));
  }
  const TokenCache& cache = dataset_.cache();
  Packer packer(cache, options_, bookmarks_[index / kSequencesPerBookmark]);
  for (int64_t i = 0; i < index % kSequencesPerBookmark; ++i) packer.skip();

  sequence.tokens.clear();
  sequence.targets.clear();
  sequence.lengths.clear();
  packer.pack([&](const DocumentExtent& document, int64_t offset, int64_t length) {
    const size_t first = sequence.tokens.size();
    sequence.tokens.resize(first + length);
    sequence.targets.resize(first + length, kIgnoredLabel);
    sequence.lengths.push_back(static_cast<int32_t>(length));
    cache.read_ids(document, offset, std::span(sequence.tokens).subspan(first));
    const int64_t targets = std::min(length, document.length - offset - 1);
    cache.read_labels(document, offset + 1, std::span(sequence.targets).subspan(first, targets));
  });
}

}  // namespace strata
