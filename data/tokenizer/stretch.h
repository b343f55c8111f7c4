#pragma once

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

}  // namespace strata::data
