#include "data/sampler.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/ops.h"
#include "core/parallel_for.h"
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
  // `chosen` gives what the selection leaves of each document in turn. By default that is read from the
  // store.
  using Chosen = std::function<DocumentExtent(int64_t document)>;
  Packer(const Sampler& sampler, Position position, Chosen chosen = {})
      : sampler_(sampler), cursor_(sampler.store_), chosen_(std::move(chosen)), position_(position) {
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
      const int64_t number = position_.document;
      document_ = chosen_ ? chosen_(number) : sampler_.selection_.choose(number, cursor_.at(number)).extent;
      if (document_.length > 0 &&
          (document_.kind != DocumentKind::conversation || !sampler_.options_.packing))
        return;
    }
  }

  const Sampler& sampler_;
  ExtentCursor cursor_;
  Chosen chosen_;
  Position position_;
  DocumentExtent document_{};
};

// Fills the index. Each thread reads, selects and bins a window of documents at a time. Only the packing in
// file order, which is quick, must then pass through them in turn.
class Sampler::Survey {
 public:
  Survey(const Sampler& sampler, const Index::Append& append, Reporter* reporter)
      : sampler_(sampler), append_(append), reporter_(reporter), windows_(sampler.store_.origin().threads) {}

  void run() {
    put(kBinStarts, members_);
    for (Packer packer(sampler_, {}, [&](int64_t document) { return chosen(document); }); !packer.is_done();
         packer.skip()) {
      if (summary_.ordered_sequences++ % sampler_.sequences_per_bookmark() == 0)
        put(kBookmarks, packer.position());
    }
    put(kSummary, summary_);
  }

 private:
  struct Window {
    std::vector<DocumentExtent> chosen;
    EpochCounts counts;
    std::vector<Bin> bins;
  };

  template <typename Entry>
  void put(Table table, const Entry& entry) {
    append_(table, bytes_of<Entry>({&entry, 1}));
  }

  const DocumentExtent& chosen(int64_t document) {
    if (document == round_.end()) start_round();
    const int64_t place = document - round_.first;
    return windows_[place / kMostPackedItems].chosen[place % kMostPackedItems];
  }

  void start_round() {
    const int64_t documents = sampler_.store_.counts().documents;
    round_ = overlap({round_.end(), std::ssize(windows_) * kMostPackedItems}, {0, documents});
    const int64_t count = divide_up(round_.count, kMostPackedItems);
    const auto documents_of = [&](int64_t window) {
      return overlap({round_.first + window * kMostPackedItems, kMostPackedItems}, round_);
    };
    parallel_for(count, static_cast<int>(count),
                 [&](int64_t window) { fill(documents_of(window), windows_[window]); });
    for (int64_t window = 0; window < count; ++window) add(documents_of(window).first, windows_[window]);
    constexpr int64_t kQuietDocuments = 50'000'000, kBytes = sizeof(DocumentExtent);
    if (reporter_ != nullptr && documents > kQuietDocuments)
      reporter_->progress("indexing documents", round_.end() * kBytes, documents * kBytes);
  }

  void fill(Range documents, Window& window) const {
    const SamplerOptions& options = sampler_.options_;
    window.counts = {};
    window.chosen.resize(documents.count);
    sampler_.store_.read_extents(documents.first, window.chosen);
    std::vector<int32_t> lengths(documents.count);
    for (int64_t i = 0; i < documents.count; ++i) {
      const Selection::Choice choice = sampler_.selection_.choose(documents.first + i, window.chosen[i]);
      count(window.chosen[i], choice, window.counts);
      window.chosen[i] = choice.extent;
      if (options.packing && choice.extent.kind == DocumentKind::conversation)
        lengths[i] = static_cast<int32_t>(choice.extent.length);
    }
    window.bins = pack_into_bins(lengths, static_cast<int32_t>(options.sequence_length));
  }

  void count(const DocumentExtent& document, const Selection::Choice& choice, EpochCounts& counts) const {
    if (choice.fate == Selection::Fate::dropped)
      ++(document.targets == 0 ? counts.dropped_without_answer : counts.dropped_as_long);
    counts.documents += choice.extent.length > 0 ? 1 : 0;
    counts.tokens += choice.extent.length;
    if (choice.fate != Selection::Fate::truncated) {
      counts.targets += choice.extent.targets;
      return;
    }
    std::vector<int32_t> labels(choice.extent.length - 1);
    sampler_.store_.read_labels(choice.extent, 1, labels);
    counts.targets += std::ssize(labels) - std::ranges::count(labels, kIgnoredLabel);
    ++counts.truncated;
  }

  void add(int64_t first_document, const Window& window) {
    for (const auto count :
         {&EpochCounts::documents, &EpochCounts::tokens, &EpochCounts::targets, &EpochCounts::truncated,
          &EpochCounts::dropped_as_long, &EpochCounts::dropped_without_answer})
      summary_.counts.*count += window.counts.*count;
    for (const Bin& bin : window.bins) {
      for (const uint16_t member : bin) put(kMembers, first_document + member);
      put(kBinStarts, members_ += std::ssize(bin));
      ++summary_.bins;
    }
  }

  const Sampler& sampler_;
  const Index::Append& append_;
  Reporter* reporter_;
  std::vector<Window> windows_;
  Range round_;  // the documents in those
  int64_t members_ = 0;
  Summary summary_;
};

Sampler::Sampler(const TokenStore& store, const SamplerOptions& options, Reporter* reporter)
    : store_(store),
      options_(options),
      selection_(store_.counts(), options.sequence_length, options.split, options.drops_long_rows) {
  STRATA_CHECK(options.sequence_length > 0);
  // An index that is made again in mid-run is made on another thread, and reports nothing.
  const auto fill = [this, reporter](const Index::Append& append) {
    Survey(*this, append, index_ ? nullptr : reporter).run();
  };
  Reporter silent;
  index_.emplace(store,
                 fmt::format("sequences {} {} {} {} {}", options.sequence_length, options.packing,
                             options.split.held_out, options.split.takes_held_out, options.drops_long_rows),
                 kTables, fill, reporter != nullptr ? *reporter : silent);
  summary_ = index_->at<Summary>(kSummary, 0);
}

std::string Sampler::identity() const {
  return fmt::format("{} {} {}", index_->identity(), options_.shuffle, options_.seed);
}

int64_t Sampler::sequences_per_bookmark() const {
  constexpr int64_t kTokensPerBookmark = int64_t{1} << 17, kMost = 64;
  return std::clamp<int64_t>(kTokensPerBookmark / options_.sequence_length, 1, kMost);
}

// Pieces that follow each other in the store are read at once, and a document that is its own labels only
// once.
void Sampler::read_pieces(std::span<const Piece> pieces, Sequence& sequence) const {
  sequence.lengths.clear();
  int64_t tokens = 0;
  for (const Piece& piece : pieces)
    tokens += sequence.lengths.emplace_back(static_cast<int32_t>(piece.length));
  sequence.tokens.resize(tokens);
  sequence.targets.assign(tokens, kIgnoredLabel);

  for (int64_t next = 0, done = 0; next < std::ssize(pieces);) {
    DocumentExtent run = {.first_token = pieces[next].first_token()};
    for (; next < std::ssize(pieces) && pieces[next].first_token() == run.first_token + run.length; ++next)
      run.length += pieces[next].length;
    store_.read_ids(run, 0, std::span(sequence.tokens).subspan(done, run.length));
    done += run.length;
  }
  for (int64_t first = 0; const auto& [document, offset, length] : pieces) {
    const int64_t targets = std::min(length, document.length - offset - (goes_on(document) ? 0 : 1));
    const int64_t known = document.first_label < 0 ? length - 1 : 0;
    std::copy_n(sequence.tokens.begin() + first + 1, known, sequence.targets.begin() + first);
    if (known < targets) {
      store_.read_labels(document, offset + 1 + known,
                         std::span(sequence.targets).subspan(first + known, targets - known));
    }
    first += length;
  }
}

uint64_t Sampler::shuffle_key(int64_t sample_number) const {
  return random_bits(random_key(options_.seed, "sample order"), sample_number / sequences_per_epoch());
}

std::vector<int64_t> Sampler::documents_in(int64_t bin) const {
  std::array<int64_t, 2> bounds{};
  index_->read<int64_t>(kBinStarts, bin, bounds);
  std::vector<int64_t> documents(bounds[1] - bounds[0]);
  index_->read<int64_t>(kMembers, bounds[0], documents);
  return documents;
}

void Sampler::read(int64_t sample_number, Sequence& sequence) const {
  const int64_t sequences = sequences_per_epoch();
  STRATA_CHECK(sample_number >= 0 && sequences > 0);
  int64_t index = sample_number % sequences;
  if (options_.shuffle) index = permute(index, sequences, shuffle_key(sample_number));

  std::vector<Piece> pieces;
  if (index < summary_.ordered_sequences) {
    Packer packer(*this, index_->at<Position>(kBookmarks, index / sequences_per_bookmark()));
    for (int64_t i = 0; i < index % sequences_per_bookmark(); ++i) packer.skip();
    packer.pack([&](const DocumentExtent& document, int64_t offset, int64_t length) {
      pieces.push_back({document, offset, length});
    });
  } else {
    for (const int64_t number : documents_in(index - summary_.ordered_sequences)) {
      const DocumentExtent document = selection_.choose(number, store_.extent(number)).extent;
      pieces.push_back({document, 0, document.length});
    }
  }
  read_pieces(pieces, sequence);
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
  for (int64_t index = 0; index < summary_.ordered_sequences; ++index) {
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
  for (int64_t bin = 0; bin < summary_.bins; ++bin) {
    if (!is_unread(summary_.ordered_sequences + bin)) continue;
    for (const int64_t number : documents_in(bin)) visit(store_.extent(number));
  }
}

}  // namespace strata::data
