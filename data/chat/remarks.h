#pragma once

// What can be trained on, but is probably not what the user meant. Each remark is a clause of a notice.

#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "data/chat/chat_template.h"

namespace strata::data {

inline constexpr std::string_view kEmptyTurn = "a question or an answer is empty";
inline constexpr std::string_view kNoEndToken =
    "no special token ends an answer, so the model will not learn to stop";

inline constexpr std::string_view kLastAnswerShortened =
    "the chat template leaves out part of the last answer, such as its thinking";

// Compares a conversation with its rendering. `turns` has, for each message, the spans that were written for
// it.
std::set<std::string_view> remarks_on(const Conversation& conversation, std::string_view text,
                                      std::span<const std::vector<TextSpan>> turns);

}  // namespace strata::data
