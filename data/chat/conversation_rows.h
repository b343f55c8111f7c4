#pragma once

// From the forms in which people keep conversations to the one that chat templates read.

#include <cstdint>
#include <functional>

#include "core/row_options.h"
#include "data/chat/chat_template.h"

namespace strata::data {

enum class ConversationForm : uint8_t { messages, alpaca, completion };

// A field of a message that TemplateFit moves to where the template looks for it.
inline constexpr std::string_view kThinkingBeforeCall = "thinking before call";

// `row` has its fields under Strata's names, and none that is null. What is wrong with it is an InputError
// that names no file. `is_revised` is set if cache format 3 read the row in another way.
Conversation to_conversation(const Json& row, ConversationForm form, const RowOptions& options,
                             bool* is_revised = nullptr);

// Adds the `input` of a prompt/completion row to its prompt, unless it is there already. Returns whether it
// did.
bool join_input(Json& row, const RowOptions& options);

// Whether a prompt/completion row has messages, and not just two texts.
bool has_message_lists(const Json& row, const RowOptions& options);

// Refuses a value of another type.
const std::string& as_text(const Json& value, std::string_view name);

// Whether content of that role may be any JSON, which reaches the template as it is.
bool may_hold_data(std::string_view role);

bool has_content_in(const Json& message, std::string_view name);  // more than "", [] or {}

// The documents to make of a conversation.
void for_each_sample(Conversation conversation, AssistantTurns turns,
                     const std::function<void(const Conversation&)>& on_sample);

}  // namespace strata::data
