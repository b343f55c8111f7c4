#include "data/tokenizer/added_tokens.h"

#include <algorithm>

#include "core/error.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && is_word_character(character_before(text, begin).code)) ||
         (end < text.size() && is_word_character(character_at(text, end).code));
}

size_t skip_space_leftward(std::string_view text, size_t offset, size_t limit) {
  while (offset > limit && is_white_space(character_before(text, offset).code)) {
    offset -= character_before(text, offset).bytes;
  }
  return offset;
}

size_t skip_space_rightward(std::string_view text, size_t offset) {
  while (offset < text.size() && is_white_space(character_at(text, offset).code)) {
    offset += character_at(text, offset).bytes;
  }
  return offset;
}

}  // namespace

AddedToken read_added_token(const Section& item, bool is_special) {
  AddedToken token{.content = item.is_text() ? item.text() : item["content"].text(), .special = true};
  if (token.content.size() > AddedToken::kMaxBytes)
    item.refuse(
        fmt::format("has {} bytes, and the limit is {}", token.content.size(), AddedToken::kMaxBytes));
  if (item.is_text()) return token;
  token.special = is_special || item["special"].flag(false);
  token.normalized = item["normalized"].flag(!token.special);
  token.lstrip = item["lstrip"].flag(false);
  token.rstrip = item["rstrip"].flag(false);
  token.single_word = item["single_word"].flag(false);
  return token;
}

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<unsigned char>(token.content[0]));
}

const AddedToken* AddedTokenFinder::longest_at_start(std::string_view text) const {
  const AddedToken* longest = nullptr;
  auto first = tokens_.begin(), last = tokens_.end();  // those that agree with the text so far
  for (size_t i = 0; i < text.size() && first != last; ++i) {
    const auto byte_of = [&](const AddedToken& token) {
      return i < token.content.size() ? static_cast<unsigned char>(token.content[i]) : -1;
    };
    const int byte = static_cast<unsigned char>(text[i]);
    first = std::partition_point(first, last, [&](const AddedToken& token) { return byte_of(token) < byte; });
    last = std::partition_point(first, last, [&](const AddedToken& token) { return byte_of(token) == byte; });
    if (first != last && first->content.size() == i + 1) longest = &*first;
  }
  return longest;
}

void AddedTokenFinder::split(Stretch stretch, const std::function<void(Stretch)>& on_text,
                             const std::function<void(int32_t, TextSpan)>& on_token) const {
  const std::string_view text = stretch.text;
  size_t done = 0;
  for (size_t offset = 0; offset < text.size() && !tokens_.empty();) {
    const bool may_start = first_bytes_[static_cast<unsigned char>(text[offset])];
    const AddedToken* token = may_start ? longest_at_start(text.substr(offset)) : nullptr;
    if (token == nullptr) {
      ++offset;
      continue;
    }
    size_t begin = offset;
    offset += token->content.size();
    if (token->single_word && touches_word(text, begin, offset)) continue;
    if (token->lstrip) begin = skip_space_leftward(text, begin, done);
    if (begin > done) on_text(stretch.slice(done, begin));
    on_token(token->id, {offset - token->content.size(), offset});
    done = token->rstrip ? skip_space_rightward(text, std::max(offset, done)) : offset;
  }
  if (done < text.size()) on_text(stretch.slice(done, text.size()));
}

}  // namespace strata::data
