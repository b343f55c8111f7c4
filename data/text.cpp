#include "data/text.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>

namespace strata::data {
namespace {

constexpr int kMostMatches = 64;  // so that the time stays linear

bool cuts_a_word(std::string_view text, size_t at) {
  return at > 0 && at < text.size() && std::isalnum(static_cast<unsigned char>(text[at - 1])) != 0 &&
         std::isalnum(static_cast<unsigned char>(text[at])) != 0;
}

}  // namespace

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (part.empty()) return from;
  const void* found = ::memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

size_t find_words(std::string_view text, std::string_view part, size_t first) {
  for (int match = 0; match < kMostMatches && first <= text.size(); ++match) {
    const size_t at = find_text(text, part, first);
    if (at == std::string_view::npos || !(cuts_a_word(text, at) || cuts_a_word(text, at + part.size())))
      return at;
    first = at + 1;
  }
  return std::string_view::npos;
}

bool quotes_input(std::string_view prompt, std::string_view input) {
  constexpr size_t kLeastBytesBeyondChance = 20;
  if (input.empty()) return true;
  size_t at = find_words(prompt, input);
  for (int match = 0; match < kMostMatches && at != std::string_view::npos; ++match) {
    const size_t next = prompt.find_first_not_of(" \t\r\"'`.?!", at + input.size());
    if (input.size() >= kLeastBytesBeyondChance || next == std::string_view::npos || prompt[next] == '\n')
      return true;
    at = find_words(prompt, input, at + 1);
  }
  return false;
}

bool is_among(std::string_view words, std::string_view word) {
  for (size_t at = 0, end = 0; at < words.size(); at = end + 1) {
    end = std::min(words.find(' ', at), words.size());
    if (words.substr(at, end - at) == word) return true;
  }
  return false;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (size_t found = 0; (found = text.find(from)) != std::string_view::npos;) {
    result.append(text, 0, found).append(to);
    text.remove_prefix(found + from.size());
  }
  result.append(text);
  return result;
}

std::string with_unix_line_ends(std::string_view text) {
  return replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
}

std::string plain_name(std::string_view name) {
  std::string plain;
  for (const unsigned char letter : name) {
    if (letter > 0x7f || std::isalnum(letter) != 0) plain += static_cast<char>(std::tolower(letter));
  }
  return plain;
}

std::optional<int64_t> parse_integer(std::string_view text, int base) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::optional<double> parse_real(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace strata::data
