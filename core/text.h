#pragma once

// Pieces of messages.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strata {

std::string format_bytes(int64_t bytes);      // "1.50 GiB"
std::string format_count(int64_t count);      // "124.4M"
std::string format_duration(double seconds);  // "4m05s"

// "1 step", "12.5k steps"
std::string count_of(int64_t count, std::string_view noun);

// Users' text in a message: in quotes, on one line, with control characters escaped, and cut if long.
std::string quote(std::string_view text);

// "a, b or c"
template <typename Words>
std::string list_of(const Words& words, const std::string& conjunction = "or") {
  std::string text;
  for (size_t left = words.size(); const auto& word : words) {
    text += word;
    if (--left > 0) text += left > 1 ? ", " : " " + conjunction + " ";
  }
  return text;
}

// Changes only the letters of ASCII.
std::string to_lower(std::string_view text);

// The candidate that `word` is probably a misspelling of, or "" if none is near.
std::string nearest_word(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace strata
