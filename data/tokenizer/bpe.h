#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/hash.h"
#include "data/tokenizer/section.h"
#include "data/tokenizer/tokenizer_file.h"
#include "data/tokenizer/unicode.h"
#include "data/tokenizer/vocabulary.h"

namespace strata::data {

// The ids of recent short words, in fixed memory. A word has one slot, and evicts what it finds there.
class WordCache {
 public:
  class alignas(64) Slot {
   public:
    bool holds(std::string_view word) const { return word == std::string_view(word_.data(), word_bytes_); }
    std::span<const int32_t> ids() const { return {ids_.data(), id_count_}; }

    // Does nothing if they do not fit.
    void store(std::string_view word, std::span<const int32_t> ids) {
      if (word.size() > word_.size() || ids.size() > ids_.size()) return;
      word_bytes_ = static_cast<uint8_t>(word.size());
      id_count_ = static_cast<uint8_t>(ids.size());
      std::copy(word.begin(), word.end(), word_.begin());
      std::copy(ids.begin(), ids.end(), ids_.begin());
    }

   private:
    uint8_t word_bytes_ = 0;
    uint8_t id_count_ = 0;
    std::array<char, 26> word_{};
    std::array<int32_t, 9> ids_{};
  };

  Slot& slot_of(std::string_view word) { return slots_[quick_hash(word) % kSlots]; }

 private:
  static constexpr size_t kSlots = size_t{1} << 16;

  std::vector<Slot> slots_ = std::vector<Slot>(kSlots);
};

// The "model" of tokenizer.json: byte-pair encoding of one word. A word starts as one symbol per letter,
// and the neighbours whose merge has the lowest rank are joined until none can be. A letter is a character,
// or for a byte-level model a byte.
class Bpe {
 public:
  // One thread's memory.
  class Workspace {
    friend class Bpe;

    struct Symbol {
      int32_t id;  // kNone once merged into its left neighbour
      int32_t previous;
      int32_t next;
    };
    struct Candidate {
      uint64_t order;  // the merge's rank, then the left symbol's index
      int32_t result;
    };

    WordCache cache_;
    std::string spelling_;
    std::vector<Symbol> symbols_;
    std::vector<Candidate> heap_;
  };

  Bpe(const Section& model, Vocabulary vocabulary, const std::vector<Merge>& merges, bool is_byte_level);

  // Appends the ids of a word, in O(n log n).
  void encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const;

  // The length of a prefix of `word` that no merge can join to the rest, so that the two can be encoded
  // apart. This finds words where the pre-tokenizer hands over a whole document.
  size_t independent_prefix(std::string_view word) const;

  // Appends the token's text; a byte token gives its byte.
  void append_text(int32_t id, std::string& text) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr int32_t kNone = Vocabulary::kNone;

  struct RankedMerge {
    int32_t left = kNone;
    int32_t right = kNone;
    int32_t rank = 0;
    int32_t result = kNone;
  };

  Character letter_at(std::string_view word, size_t offset) const;
  size_t slot_of(int32_t left, int32_t right) const;
  void find_seams(const std::vector<Merge>& merges);
  int32_t find_whole(std::string_view word, Workspace& workspace) const;
  void make_symbols(std::string_view word, Workspace& workspace) const;
  void merge_symbols(Workspace& workspace) const;

  Vocabulary vocabulary_;
  bool is_byte_level_;
  bool ignores_merges_;  // for a word that is a token as it stands
  bool fuses_unknown_;
  int32_t unknown_id_ = kNone;
  std::array<int32_t, 512> letter_ids_{};    // of the lowest code points
  std::array<int32_t, 256> fallback_ids_{};  // of <0x00> to <0xFF>, if the model falls back on bytes
  std::vector<RankedMerge> merges_;          // by the hash of the pair, with linear probing
  std::vector<bool> seams_;  // by the hash of two letters: does a merge join them? Empty if we cannot tell
};

}  // namespace strata::data
