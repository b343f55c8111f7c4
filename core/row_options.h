#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace strata {

// The fields of a row that Strata reads, then those of a message.
inline constexpr std::array<std::string_view, 18> kColumnNames = {
    "text",         "input_ids", "labels",     "attention_mask",       "messages", "conversations",
    "conversation", "system",    "tools",      "instruction",          "input",    "output",
    "history",      "prompt",    "completion", "chat_template_kwargs", "role",     "content"};
inline constexpr size_t kRowColumns = kColumnNames.size() - 2;

inline constexpr std::array<std::string_view, 5> kRoleNames = {"system", "user", "assistant", "tool",
                                                               "tool_call"};

// In a job's data.columns: the fields to pass over. Its value there has a name on each line.
inline constexpr std::string_view kIgnoreKey = "ignore";

enum class AssistantTurns : uint8_t { all, last, separate };

// From Strata's name to the one in the user's files.
using Renaming = std::map<std::string, std::string, std::less<>>;

struct RowOptions {
  bool ignores(std::string_view field) const;

  Renaming columns;
  Renaming roles;
  AssistantTurns turns = AssistantTurns::all;
  std::vector<std::string> ignored;  // fields that count as absent
  std::string encoding;  // of text files without a byte-order mark, as iconv names it; "" is UTF-8
};

// As people mean names: whatever the letter case, and the spaces around them.
inline bool is_same_name(std::string_view a, std::string_view b) {
  const auto trimmed = [](std::string_view text) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
    return text.substr(0, text.find_last_not_of(" \t") + 1);
  };
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::equal(trimmed(a), trimmed(b), {}, lower, lower);
}

inline bool RowOptions::ignores(std::string_view field) const {
  return std::ranges::any_of(ignored, [&](const std::string& other) { return is_same_name(field, other); });
}

}  // namespace strata
