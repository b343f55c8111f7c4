#pragma once

// The forms that a row may have, and the names of their fields.

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/row_options.h"
#include "data/chat/conversation_rows.h"

namespace strata::data {

struct RowForm {
  std::string_view name;
  std::array<std::string_view, 2> marks;  // the fields that it cannot do without
  std::array<std::string_view, 5> options;
  std::optional<ConversationForm> conversation;
};

// A row that has several is read as the first.
inline constexpr RowForm kForms[] = {
    {"input_ids", {"input_ids"}, {"labels", "attention_mask"}},
    {"messages", {"messages"}, {"system", "tools", "chat_template_kwargs"}, ConversationForm::messages},
    {"ShareGPT", {"conversations"}, {"system", "tools", "chat_template_kwargs"}, ConversationForm::messages},
    {"messages", {"conversation"}, {"system", "tools", "chat_template_kwargs"}, ConversationForm::messages},
    {"Alpaca",
     {"instruction", "output"},
     {"input", "system", "history", "tools", "chat_template_kwargs"},
     ConversationForm::alpaca},
    {"prompt/completion",
     {"prompt", "completion"},
     {"input", "system", "tools", "chat_template_kwargs"},
     ConversationForm::completion},
    {"text", {"text"}},
};

// What a message says to a file whose columns are not recognised.
inline constexpr std::string_view kRowForms =
    R"("text", "messages", "conversations", "instruction" and "output", "prompt" and "completion", or "input_ids")";

// Strata's name for a column, or "" if it does not read it.
std::string_view column_meant(std::string_view name, const RowOptions& options);

// Whether this name of Strata's is the first field of some form.
bool starts_a_form(std::string_view name);

// Whether a header has every field that some form needs.
bool names_a_form(std::span<const std::string> columns, const RowOptions& options);

}  // namespace strata::data
