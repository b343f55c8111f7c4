#include "data/sampler.h"

#include <algorithm>

#include "core/error.h"
#include "core/ops.h"
#include "data/bin_packing.h"
#include "data/permutation.h"

namespace strata::data {

static_assert(kIgnoredLabel == kNoTarget, "labels become targets as they are");

namespace {

// Whether the last token has a target, as in a stretch that was cut from a longer document.
bool goes_on(const DocumentExtent& document) {
  return document.kind != DocumentKind::conversation && document.targets == document.length;
}

}  // namespace

// Deals documents into sequences in file order, from a position on.
class Sampler::Packer {
 public:
  Packer(const Sampler& sampler, Position position)
      : sampler_(sampler), cursor_(sampler.store_), position_(position) {
    find_document();
  }

  Position position() const { return position_; }
  bool is_done() const { return position_.document == sampler_.store_.counts().documents; }

  // Calls on_piece(document, offset, length) for each piece of the next sequence.
  template <typename OnPiece>
  void pack(const OnPiece& on_piece) {
    const SamplerOptions& options = sampler_.options_;
    for (int64_t room = options.sequence_length; room > 0 && !is_done();) {
      const bool fits_a_sequence = document_.length <= options.sequence_length;
      if (document_.kind != DocumentKind::text && fits_a_sequence && document_.length > room) return;
      const int64_t length = std::min(room, document_.length - position_.offset);
      on_piece(document_, position_.offset, length);
      room -= length;
      position_.offset += length;
      if (position_.offset == document_.length) {
        position_ = {position_.document + 1, 0};
        find_document();
      }
      if (!options.packing) return;
    }
  }

  void skip() {
    pack([](const DocumentExtent& /*document*/, int64_t /*offset*/, int64_t /*length*/) {});
  }

 private:
  void find_document() {
    for (; !is_done(); ++position_.document) {
      document_ = sampler_.selection_.choose(position_.document, cursor_.at(position_.document)).extent;
      if (document_.length > 0 &&
          (document_.kind != DocumentKind::conversation || !sampler_.options_.packing))
        return;
    }
  }

  const Sampler& sampler_;
  ExtentCursor cursor_;
  Position position_;
  DocumentExtent document_{};
};

Sampler::Sampler(const TokenStore& store, const SamplerOptions& options)
    : store_(store),
      options_(options),
      selection_(store_.counts(), options.sequence_length, options.split, options.drops_long_rows) {
  STRATA_CHECK(options.sequence_length > 0);
  survey();
  for (Packer packer(*this, {}); !packer.is_done(); packer.skip()) {
    if (ordered_sequences_++ % kSequencesPerBookmark == 0) bookmarks_.push_back(packer.position());
  }
}

void Sampler::count(const DocumentExtent& document, const Selection::Choice& choice) {
  if (choice.fate == Selection::Fate::dropped)
    ++(document.targets == 0 ? counts_.dropped_without_answer : counts_.dropped_as_long);
  counts_.documents += choice.extent.length > 0 ? 1 : 0;
  counts_.tokens += choice.extent.length;
  if (choice.fate != Selection::Fate::truncated) {
    counts_.targets += choice.extent.targets;
    return;
  }
  std::vector<int32_t> labels(choice.extent.length - 1);
  store_.read_labels(choice.extent, 1, labels);
  counts_.targets += std::ssize(labels) - std::ranges::count(labels, kIgnoredLabel);
  ++counts_.truncated;
}

void Sampler::survey() {
  ExtentCursor cursor(store_);
  for (int64_t first = 0; first < store_.counts().documents; first += kMostPackedItems) {
    std::vector<int32_t> lengths(std::min(kMostPackedItems, store_.counts().documents - first));
    for (int64_t i = 0; i < std::ssize(lengths); ++i) {
      const Selection::Choice choice = selection_.choose(first + i, cursor.at(first + i));
      count(cursor.at(first + i), choice);
      if (options_.packing && choice.extent.kind == DocumentKind::conversation)
        lengths[i] = static_cast<int32_t>(choice.extent.length);
    }
    window_starts_.push_back(std::ssize(bin_starts_) - 1);
    for (const Bin& bin : pack_into_bins(lengths, static_cast<int32_t>(options_.sequence_length))) {
      members_.insert(members_.end(), bin.begin(), bin.end());
      bin_starts_.push_back(std::ssize(members_));
    }
  }
}

void Sampler::append(const DocumentExtent& document, int64_t offset, int64_t length,
                     Sequence& sequence) const {
  const size_t first = sequence.tokens.size();
  sequence.tokens.resize(first + length);
  sequence.targets.resize(first + length, kIgnoredLabel);
  sequence.lengths.push_back(static_cast<int32_t>(length));
  store_.read_ids(document, offset, std::span(sequence.tokens).subspan(first));
  const int64_t targets = std::min(length, document.length - offset - (goes_on(document) ? 0 : 1));
  store_.read_labels(document, offset + 1, std::span(sequence.targets).subspan(first, targets));
}

uint64_t Sampler::shuffle_key(int64_t sample_number) const {
  return random_bits(random_key(options_.seed, "sample order"), sample_number / sequences_per_epoch());
}

int64_t Sampler::document_in_bin(int64_t bin, int64_t member) const {
  const int64_t window = std::ranges::upper_bound(window_starts_, bin) - window_starts_.begin() - 1;
  return window * kMostPackedItems + members_[member];
}

void Sampler::read(int64_t sample_number, Sequence& sequence) const {
  const int64_t sequences = sequences_per_epoch();
  STRATA_CHECK(sample_number >= 0 && sequences > 0);
  int64_t index = sample_number % sequences;
  if (options_.shuffle) index = permute(index, sequences, shuffle_key(sample_number));
  sequence.tokens.clear();
  sequence.targets.clear();
  sequence.lengths.clear();

  if (index < ordered_sequences_) {
    Packer packer(*this, bookmarks_[index / kSequencesPerBookmark]);
    for (int64_t i = 0; i < index % kSequencesPerBookmark; ++i) packer.skip();
    return packer.pack([&](const DocumentExtent& document, int64_t offset, int64_t length) {
      append(document, offset, length, sequence);
    });
  }
  const int64_t bin = index - ordered_sequences_;
  for (int64_t member = bin_starts_[bin]; member < bin_starts_[bin + 1]; ++member) {
    const int64_t number = document_in_bin(bin, member);
    const DocumentExtent document = selection_.choose(number, store_.extent(number)).extent;
    append(document, 0, document.length, sequence);
  }
}

void Sampler::for_each_unread(int64_t sample_number,
                              const std::function<void(const DocumentExtent&)>& visit) const {
  const int64_t sequences = sequences_per_epoch();
  const uint64_t key = shuffle_key(sample_number);
  const auto is_unread = [&](int64_t index) {
    return (options_.shuffle ? permute(index, sequences, key, Permuting::inverse) : index) >=
           sample_number % sequences;
  };

  DocumentExtent stretch{};  // grows for as long as the pieces of one document follow each other
  const auto end_stretch = [&] {
    if (stretch.length > 0) visit(std::exchange(stretch, {}));
  };
  Packer packer(*this, {});
  for (int64_t index = 0; index < ordered_sequences_; ++index) {
    if (!is_unread(index)) {
      end_stretch();
      packer.skip();
      continue;
    }
    packer.pack([&](const DocumentExtent& document, int64_t offset, int64_t length) {
      if (document.kind == DocumentKind::conversation)
        return visit(store_.extent(packer.position().document));
      if (stretch.length == 0) {
        stretch = {.first_token = document.first_token + offset,
                   .first_label = document.first_label < 0 ? -1 : document.first_label + offset,
                   .kind = document.kind};
      }
      const bool is_end = offset + length == document.length;
      stretch.length += length;
      stretch.targets = stretch.length - (is_end && !goes_on(document) ? 1 : 0);
      if (is_end) end_stretch();
    });
  }
  for (int64_t bin = 0; bin + 1 < std::ssize(bin_starts_); ++bin) {
    if (!is_unread(ordered_sequences_ + bin)) continue;
    for (int64_t member = bin_starts_[bin]; member < bin_starts_[bin + 1]; ++member)
      visit(store_.extent(document_in_bin(bin, member)));
  }
}

}  // namespace strata::data
