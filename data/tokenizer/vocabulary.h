#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strata::data {

// Tokens as tokenizer.json spells them, and their ids. Flat, so that a large one loads in milliseconds.
class Vocabulary {
 public:
  static constexpr int64_t kMaxSize = int64_t{1} << 24;
  static constexpr int32_t kNone = -1;

  explicit Vocabulary(int64_t most_tokens);

  // False if the spelling or the id is there already.
  bool add(std::string_view spelling, int32_t id);

  int32_t find(std::string_view spelling) const { return slots_[slot_of(spelling)]; }  // or kNone
  std::string_view spelling(int32_t id) const;                                         // or ""

  int64_t token_count() const { return token_count_; }
  int64_t id_limit() const { return std::ssize(places_); }  // the highest id + 1

 private:
  struct Place {
    int32_t offset = kNone;
    int32_t bytes = 0;
  };

  size_t slot_of(std::string_view spelling) const;

  std::string spellings_;
  std::vector<Place> places_;   // by id
  std::vector<int32_t> slots_;  // ids by the hash of their spelling, with linear probing
  int64_t token_count_ = 0;
};

}  // namespace strata::data
