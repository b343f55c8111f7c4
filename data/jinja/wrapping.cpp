// Python's textwrap, which the filter `wordwrap` calls.

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "data/jinja/builtins.h"
#include "data/jinja/strings.h"

namespace strata::data::jinja {
namespace {

using Characters = std::u32string_view;

bool is_gap(char32_t code) {
  return code == ' ' || (code >= '\t' && code <= '\r');
}

// The places within words at which a line may end: after a hyphen between letters, and on both sides of a
// dash.
bool may_break_at(Characters text, int64_t at) {
  const auto code = [&](int64_t i) { return i >= 0 && i < std::ssize(text) ? text[i] : U' '; };
  const auto is_letter = [&](int64_t i) {
    return is_word_letter(code(i)) && (code(i) < '0' || code(i) > '9');
  };
  const auto is_dash = [&](int64_t begin, int64_t end) {
    return end - begin >= 2 && is_word_letter(code(end)) &&
           (is_word_letter(code(begin - 1)) ||
            Characters(U"!\"'&.,?").find(code(begin - 1)) != Characters::npos);
  };
  if ((code(at - 1) == '-') == (code(at) == '-')) return false;
  int64_t begin = at, end = at;
  while (code(begin - 1) == '-') --begin;
  while (code(end) == '-') ++end;
  if (is_dash(begin, end)) return true;
  return code(at - 1) == '-' && is_letter(at - 2) &&
         (is_letter(at - 3) || (code(at - 3) == '-' && is_letter(at - 4))) && is_letter(at) &&
         is_letter(at + (code(at + 1) == '-' ? 2 : 1));
}

// Runs of white space, and the parts of words.
std::deque<Characters> cut_into_chunks(Characters text, bool breaks_at_hyphens) {
  std::deque<Characters> chunks;
  for (size_t begin = 0, at = 1; at <= text.size(); ++at) {
    if (at < text.size() && is_gap(text[at]) == is_gap(text[at - 1]) &&
        !(breaks_at_hyphens && may_break_at(text, static_cast<int64_t>(at))))
      continue;
    chunks.push_back(text.substr(begin, at - begin));
    begin = at;
  }
  return chunks;
}

// As much of a word that is longer than any line as there is room for, or up to its last hyphen.
Characters start_of_long_word(Characters word, size_t room, bool breaks_at_hyphens) {
  const Characters start = word.substr(0, room);
  const size_t hyphen = breaks_at_hyphens ? start.rfind('-') : Characters::npos;
  return hyphen != Characters::npos && start.find_first_not_of('-') < hyphen ? start.substr(0, hyphen + 1)
                                                                             : start;
}

}  // namespace

List wrap_line(std::string_view line, int64_t width, bool breaks_words, bool breaks_at_hyphens,
               Budget& budget) {
  if (width < 1) throw InputError("the width for 'wordwrap' must be at least 1.");
  budget.spend(4 * std::ssize(line));
  const std::u32string text = to_characters(line);
  std::deque<Characters> chunks = cut_into_chunks(text, breaks_at_hyphens);
  const auto is_blank = [](Characters chunk) { return std::ranges::all_of(chunk, is_space); };
  List lines;
  while (!chunks.empty()) {
    budget.spend(12 + std::ssize(chunks.front()) / 8);
    if (!lines.empty() && is_blank(chunks.front())) chunks.pop_front();
    std::vector<Characters> taken;
    int64_t room = width;
    for (; !chunks.empty() && std::ssize(chunks.front()) <= room; chunks.pop_front())
      room -= std::ssize(taken.emplace_back(chunks.front()));
    if (!chunks.empty() && std::ssize(chunks.front()) > width && (breaks_words || taken.empty())) {
      Characters& word = chunks.front();
      word.remove_prefix(
          taken.emplace_back(breaks_words ? start_of_long_word(word, room, breaks_at_hyphens) : word).size());
      if (word.empty()) chunks.pop_front();
    }
    if (!taken.empty() && is_blank(taken.back())) taken.pop_back();
    if (!taken.empty()) lines.emplace_back(to_utf8({taken.front().begin(), taken.back().end()}));
  }
  return lines;
}

}  // namespace strata::data::jinja
