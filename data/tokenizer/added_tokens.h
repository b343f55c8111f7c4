#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer.h"
#include "data/tokenizer/section.h"
#include "data/tokenizer/stretch.h"

namespace strata::data {

// A token that is found in the text whole, before any splitting.
struct AddedToken {
  static constexpr size_t kMaxBytes = 1024;

  std::string content;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;   // looked for after the normalizer has run, not before
  bool lstrip = false;       // swallows the white space on its left
  bool rstrip = false;       // and on its right
  bool single_word = false;  // not found inside a word
};

// Without its id. `item` is an object, or the text of a special token.
AddedToken read_added_token(const Section& item, bool is_special = false);

// Finds added tokens: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  AddedTokenFinder() = default;
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  // Reports the tokens, each with where its content lies in the stretch, and the text between them, in order.
  void split(Stretch stretch, const std::function<void(Stretch)>& on_text,
             const std::function<void(int32_t, TextSpan)>& on_token) const;

 private:
  const AddedToken* longest_at_start(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // sorted by content
  std::bitset<256> first_bytes_;
};

}  // namespace strata::data
