#pragma once

#include <string>
#include <string_view>

namespace strata::data {

// Bytes that are not UTF-8 pass through, for the parser of rows to refuse.
inline void append_json_string(std::string_view text, std::string& out) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  out += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') out += '\\';
    if (static_cast<unsigned char>(letter) >= ' ') {
      out += letter;
    } else {
      out += {'\\', 'u', '0', '0', kDigits[letter >> 4], kDigits[letter & 15]};
    }
  }
  out += '"';
}

}  // namespace strata::data
