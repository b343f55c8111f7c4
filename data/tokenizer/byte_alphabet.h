#pragma once

// Byte-level vocabularies spell each byte as a printable character.

#include <array>
#include <cstdint>

namespace strata::data {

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

}  // namespace strata::data
