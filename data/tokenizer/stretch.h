#pragma once

#include <string>
#include <string_view>

namespace strata::data {

// Text on its way through the tokenizer. What comes before it decides whether it gets a leading space.
struct Stretch {
  enum class After {
    kNothing,  // it starts the document
    kBreak,    // an added token, or a split by the pre-tokenizer
    kCut,      // it carries on from the previous part of the document
  };

  std::string_view text;
  After after = After::kNothing;

  Stretch slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), begin == 0 ? after : After::kBreak};
  }
};

inline std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (size_t found = 0; (found = text.find(from)) != std::string_view::npos;) {
    result.append(text, 0, found).append(to);
    text.remove_prefix(found + from.size());
  }
  result.append(text);
  return result;
}

}  // namespace strata::data
