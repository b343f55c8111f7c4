#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/sequence.h"
#include "data/dataset.h"
#include "data/index.h"
#include "data/selection.h"

namespace strata::data {

struct SamplerOptions {
  int64_t sequence_length = 0;
  bool shuffle = true;
  bool packing = true;
  uint64_t seed = 0;
  Split split;
  bool drops_long_rows = false;  // rather than truncate conversations that are longer than a sequence
};

// What an epoch holds.
struct EpochCounts {
  int64_t documents = 0;  // the truncated among them, and not the dropped
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t truncated = 0;
  int64_t dropped_as_long = 0;  // conversations that are too long, or whose first target lies past a sequence
  int64_t dropped_without_answer = 0;
};

// The order of training. A sample is a function of the seed and its number, and each epoch has every selected
// token once. Keeps a reference to the dataset.
class Sampler {
 public:
  // `reporter` is for the making of the index, and may be null.
  Sampler(const TokenStore& store, const SamplerOptions& options, Reporter* reporter = nullptr);
  Sampler(const Dataset& dataset, const SamplerOptions& options, Reporter* reporter = nullptr)
      : Sampler(dataset.store(), options, reporter) {}

  // Differs where the samples do.
  std::string identity() const;

  const TokenStore& store() const { return store_; }
  const SamplerOptions& options() const { return options_; }

  int64_t sequences_per_epoch() const { return summary_.ordered_sequences + summary_.bins; }
  const EpochCounts& counts() const { return summary_.counts; }
  const Selection& selection() const { return selection_; }

  // Numbers run on into further epochs. Reuses the capacity of `sequence`. Safe from several threads.
  void read(int64_t sample_number, Sequence& sequence) const;

  // What the samples from this number to the end of its epoch hold, each stretch of a document as a document
  // of its own. Conversations come whole. A stretch that ends inside its document has a target for its last
  // token too, and says so by having as many targets as tokens.
  void for_each_unread(int64_t sample_number, const std::function<void(const DocumentExtent&)>& visit) const;

 private:
  struct Position {
    int64_t document = 0;
    int64_t offset = 0;
  };
  struct Piece {
    DocumentExtent document;
    int64_t offset = 0;
    int64_t length = 0;

    int64_t first_token() const { return document.first_token + offset; }
  };
  struct Summary {
    EpochCounts counts;
    int64_t ordered_sequences = 0;
    int64_t bins = 0;
  };
  class Packer;
  class Survey;

  // Documents are packed once; shuffling orders the sequences. Most are packed in file order, and such a
  // sequence is found by packing on from the nearest bookmark. Conversations are packed by length instead,
  // into bins, within windows of documents.
  enum Table : uint8_t { kBookmarks, kMembers, kBinStarts, kSummary, kTables };

  int64_t sequences_per_bookmark() const;
  uint64_t shuffle_key(int64_t sample_number) const;
  std::vector<int64_t> documents_in(int64_t bin) const;
  void read_pieces(std::span<const Piece> pieces, Sequence& sequence) const;

  const TokenStore& store_;
  SamplerOptions options_;
  Selection selection_;
  std::optional<Index> index_;
  Summary summary_;
};

}  // namespace strata::data
