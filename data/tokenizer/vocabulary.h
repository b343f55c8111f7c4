#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strata::data {

// Byte-level vocabularies spell each byte as a printable character.
inline constexpr std::array<char32_t, 256> kLetterOfByte = [] {
  std::array<char32_t, 256> letters{};
  char32_t next = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    letters[byte] = printable ? byte : next++;
  }
  return letters;
}();

// -1 for a character that spells no byte.
inline constexpr std::array<int16_t, 324> kByteOfLetter = [] {
  std::array<int16_t, 324> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = static_cast<int16_t>(byte);
  return bytes;
}();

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
