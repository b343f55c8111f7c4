#include "data/chat/words.h"

#include <cctype>

#include "data/jinja/strings.h"

namespace strata::data {
namespace {

constexpr int kMostMatches = 64;  // so that the time stays linear

bool cuts_a_word(std::string_view text, size_t at) {
  return at > 0 && at < text.size() && std::isalnum(static_cast<unsigned char>(text[at - 1])) != 0 &&
         std::isalnum(static_cast<unsigned char>(text[at])) != 0;
}

}  // namespace

size_t find_words(std::string_view text, std::string_view part, size_t first) {
  for (int match = 0; match < kMostMatches && first <= text.size(); ++match) {
    const size_t at = jinja::find_text(text, part, first);
    if (at == std::string_view::npos || !(cuts_a_word(text, at) || cuts_a_word(text, at + part.size())))
      return at;
    first = at + 1;
  }
  return std::string_view::npos;
}

bool quotes_input(std::string_view prompt, std::string_view input) {
  constexpr size_t kLeastBytesBeyondChance = 20;
  input = jinja::strip(input);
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

}  // namespace strata::data
