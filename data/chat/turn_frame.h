#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/strings.h"
#include "data/tokenizer.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {

// What a chat template writes around an answer.
struct TurnFrame {
  struct Footer {
    std::string text;
    size_t trained_bytes;
    bool has_end_token;
  };

  std::string prompt;      // the generation prompt; may be empty
  std::string prompt_end;  // its part within the turn, if it starts before that
  std::string header;
  std::vector<Footer> footers;  // of the last turn, then of an earlier one
  std::string end_of_sequence;
  size_t opening_token_bytes = 0;  // of the added token with which the header starts, if it does
  bool is_last_open = false;       // nothing follows the last answer's footer

  // GLM's answers have no footer. The model ends one by writing the token that opens the next turn.
  std::string question_opener;  // empty for any other template
  std::string result_opener;

  // gpt-oss closes an earlier answer with the token that also closes thinking, so nothing may stop at it. It
  // is not trained there, or the model would learn to end an answer without stopping.
  bool skips_earlier_end = false;

  // All in which the ids or labels differ from those of the first release.
  std::string revision() const {
    return std::string(missing_end()) + question_opener + result_opener +
           (skips_earlier_end ? footers.back().text : "");
  }

  bool starts_as_usual(std::string_view turn) const {
    return (!prompt.empty() && turn.starts_with(prompt)) || (!header.empty() && turn.starts_with(header));
  }

  // Some templates leave the last answer open, for a model to go on with it. This is what would end it.
  std::string_view missing_end() const {
    const Footer &last = footers.front(), &earlier = footers.back();
    return is_last_open && !last.has_end_token && earlier.has_end_token && earlier.text.starts_with(last.text)
               ? std::string_view(earlier.text)
                     .substr(last.text.size(),
                             earlier.trained_bytes - std::min(earlier.trained_bytes, last.text.size()))
               : "";
  }

  size_t header_bytes(std::string_view turn, bool is_first) const {
    if (prompt_end.size() > header.size() && turn.starts_with(prompt_end)) return prompt_end.size();
    for (const std::string& known : {prompt, header}) {
      const size_t found = is_first ? turn.find(known) : turn.starts_with(known) ? 0 : std::string::npos;
      if (!known.empty() && found != std::string::npos) return found + known.size();
    }
    size_t common = std::ranges::mismatch(turn, header).in1 - turn.begin();
    while (common < turn.size() && is_continuation_byte(turn[common])) --common;
    return common < opening_token_bytes ? 0 : common;  // an answer that goes on with a turn has no header
  }

  size_t trained_end(std::string_view text, TextSpan turn, bool is_last) const {
    const std::string_view written = text.substr(turn.begin, turn.end - turn.begin);
    const Footer& footer = is_last ? footers.front() : footers.back();
    if (!footer.has_end_token && !end_of_sequence.empty() &&
        text.substr(turn.end).starts_with(end_of_sequence))
      return turn.end + end_of_sequence.size();
    if (!written.ends_with(footer.text)) return turn.begin + jinja::strip_right(written).size();
    return turn.end - footer.text.size() + (skips_earlier_end && !is_last ? 0 : footer.trained_bytes);
  }

  // The length of the opener with which `text` starts, or 0.
  size_t opener_bytes(std::string_view text) const {
    if (text.starts_with(question_opener)) return question_opener.size();
    return text.starts_with(result_opener) ? result_opener.size() : 0;
  }

  // The model has to write what no prompt ends with: white space, and all that follows the generation prompt.
  // That may start `before` the turn.
  void limit_header_to_prompt(std::string_view before) {
    constexpr size_t kMostBytes = 1024;
    for (size_t outside = std::min(prompt.size(), kMostBytes); outside > 0; --outside) {
      const std::string_view whole = prompt;
      if (!before.ends_with(whole.substr(0, outside))) continue;
      if (prompt_end.empty()) prompt_end = whole.substr(outside);
      if (!header.starts_with(whole.substr(outside))) continue;
      header = whole.substr(outside);
      return;
    }
    const std::string_view visible = jinja::strip_right(prompt);
    if (jinja::strip(header).empty() || (!visible.empty() && jinja::strip_right(before).ends_with(visible)))
      header.clear();
  }

  void add_footer(std::string_view text, const Tokenizer& tokenizer) {
    for (const int32_t& id : tokenizer.encode_spans(text, {})) {
      const std::string token = tokenizer.decode({&id, 1});
      if (!tokenizer.is_added(id) || jinja::strip(token).empty() || text.find(token) == std::string::npos)
        continue;
      return footers.push_back({std::string(text), text.find(token) + token.size(), true});
    }
    const size_t visible = jinja::strip_right(text).size();
    footers.push_back({std::string(text), visible > 0 ? visible : text.size(), false});
  }
};

}  // namespace strata::data
