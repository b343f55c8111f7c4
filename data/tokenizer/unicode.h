#pragma once

// UTF-8, and characters as the `tokenizers` library sees them. Text must be valid unless a function says
// otherwise.

#include <cstddef>
#include <string>
#include <string_view>

namespace strata::data {

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

struct Character {
  char32_t code;
  size_t bytes;
};

inline bool is_continuation_byte(char byte) {
  return (byte & 0xc0) == 0x80;
}

inline Character character_at(std::string_view text, size_t offset) {
  const auto lead = static_cast<unsigned char>(text[offset]);
  if (lead < 0x80) return {lead, 1};
  const size_t bytes = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  char32_t code = lead & (0x7f >> bytes);
  for (size_t i = 1; i < bytes; ++i) code = code << 6 | (text[offset + i] & 0x3f);
  return {code, bytes};
}

inline Character character_before(std::string_view text, size_t offset) {
  while (is_continuation_byte(text[--offset])) continue;
  return character_at(text, offset);
}

void append_utf8(char32_t code, std::string& text);

// The length of the longest prefix of any bytes that is valid UTF-8.
size_t valid_utf8_bytes(std::string_view text);

// Any bytes, less what may be part of a character at either end.
std::string_view whole_characters(std::string_view text);

bool is_white_space(char32_t code);
bool is_letter_or_number(char32_t code);
bool is_punctuation(char32_t code);
bool is_word_character(char32_t code);  // \w

// PCRE2 may be a few Unicode versions behind. Gives text of the same length in which the letters, marks and
// numbers that it lacks are replaced by older ones of their category. It is `text` itself or lies in `copy`.
std::string_view with_old_characters(std::string_view text, std::string& copy);

std::string to_nfc(std::string_view text);

}  // namespace strata::data
