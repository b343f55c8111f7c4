#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strata::data::jinja {

struct Token {
  enum class Kind : uint8_t { text, open_output, open_tag, close, name, string, number, symbol, end };

  Kind kind;
  std::string text;  // of a string, with its escapes resolved
  int line;
};

// Drops comments and applies white-space control, with trim_blocks and lstrip_blocks on. The last token is
// `end`. `source` is UTF-8, and `origin` starts each message.
std::vector<Token> split_into_tokens(std::string_view source, std::string_view origin);

}  // namespace strata::data::jinja
