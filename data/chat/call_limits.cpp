#include "data/chat/call_limits.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/json_fields.h"
#include "data/chat/tool_calls.h"
#include "data/text.h"

namespace strata::data {

CallLimits::CallLimits(const Render& render, const Json& call_turn, std::string_view end_of_sequence) {
  const std::string asked = "probe_question";
  const Json question = make_message("user", asked);
  const auto after_question = [&](Json::Array messages, bool add_generation_prompt = false) {
    const std::string text = render(std::move(messages), add_generation_prompt);
    const size_t found = text.rfind(asked);
    return found == std::string::npos ? "" : text.substr(found + asked.size());
  };
  const Json& call = items_at(call_turn, "tool_calls").front();
  const std::string_view name = text_at(function_of(call), "name");
  const std::string one = after_question({question, call_turn});
  if (!has_part(one, name)) return;

  Json with_two = call_turn;
  with_two.set("tool_calls", Json::Array(2, call));
  const std::string two = after_question({question, with_two});
  writes_only_first_call_ = two == one;
  leaves_call_open_ = two.ends_with(end_of_sequence) && !one.ends_with(end_of_sequence);

  Json result = make_message("tool", "R");
  result.set("name", std::string(name));
  result.set("tool_call_id", member_at(call, "id"));
  const std::string later =
      after_question({question, call_turn, result, make_message("assistant", "A"), question, call_turn});
  const std::string prompt = after_question(Json::Array(1, question), true);
  const std::string_view header(one.begin(), std::ranges::mismatch(one, prompt).in1);
  opens_only_first_turn_ = has_part(later, name) && !later.starts_with(header);
}

std::string CallLimits::fault_in(const Conversation& conversation) const {
  bool has_called = false;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    const size_t calls = items_at(conversation.messages[i], "tool_calls").size();
    if (calls == 0) continue;
    if (writes_only_first_call_ && calls > 1) {
      return fmt::format(
          "message {} has {} tool calls, and the chat template writes only the first. Give each call a "
          "message of its own, followed by its result, or name another template in data.chat_template.",
          i + 1, calls);
    }
    if (leaves_call_open_ || (opens_only_first_turn_ && has_called)) {
      return fmt::format(
          "message {} has tool calls, and the chat template {}. Remove the row, or name a later version of "
          "the template in data.chat_template.",
          i + 1,
          leaves_call_open_ ? "does not end a turn after its last call"
                            : "opens only the first turn that has any");
    }
    has_called = true;
  }
  return "";
}

}  // namespace strata::data
