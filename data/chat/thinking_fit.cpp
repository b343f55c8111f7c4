#include "data/chat/thinking_fit.h"

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/conversation_rows.h"
#include "data/text.h"

namespace strata::data {

ThinkingFit::ThinkingFit(const std::function<std::string(const Conversation&)>& render) {
  const std::string thought = "probe_thought", text = "probe_text";
  const auto render_twice = [&](const Json& content) {  // a template may drop earlier thinking
    const Json question = make_message("user", "Q"),
               answer = Json::Object{{"role", "assistant"}, {"content", content}};
    return render({{question, answer, question, answer}});
  };
  const std::string with_parts =
      render_twice(Json::Array{Json::Object{{"type", "thinking"}, {"thinking", thought}},
                               Json::Object{{"type", "text"}, {"text", text}}});
  const size_t start = render_twice(text).find(text), thought_start = with_parts.find(thought, start),
               text_start = with_parts.find(text, thought_start);
  if (text_start == std::string::npos) return;
  const std::string open = with_parts.substr(start, thought_start - start),
                    close = with_parts.substr(thought_start + thought.size(),
                                              text_start - thought_start - thought.size());
  if (has_part(open, "\"thinking\"") || has_part(open, "'thinking'"))
    return;  // it prints a part that it does not know
  if (render_twice(open + thought + close + text) != with_parts) return;
  open_ = open;
  close_ = close;
}

bool ThinkingFit::join_parts(Json& message) const {
  if (member_at(message, "content").array() == nullptr || may_hold_data(text_at(message, "role")))
    return false;
  std::string text, thinking;
  for (const Json& part : items_at(message, "content")) {
    if (part.find("thinking") == nullptr) {
      text += text_at(part, "text");
    } else if (writes_parts()) {
      text.append(open_).append(text_at(part, "thinking")).append(close_);
    } else {
      thinking += text_at(part, "thinking");
    }
  }
  if (!text_at(message, "reasoning_content").empty())
    throw InputError("a message has thinking both among its parts and in a field. Keep one.");
  if (!thinking.empty() && text_at(message, "role") != "assistant") {
    throw InputError(
        "the chat template has no place for thinking in a message whose role is {}. Make that part text.",
        quote(text_at(message, "role")));
  }
  message.set("content", std::move(text));
  if (!thinking.empty()) set_thinking(message, thinking);
  return true;
}

bool ThinkingFit::move_into_content(Json& message) const {
  const std::string_view thinking = text_at(message, "reasoning_content");
  if (!writes_parts() || thinking.empty()) return false;
  message.set("content", fmt::format("{}{}{}{}", open_, thinking, close_, text_at(message, "content")));
  message = without(message, {"reasoning_content", "thinking", "reasoning"});
  return true;
}

void set_thinking(Json& message, const std::string& thinking) {
  for (const char* name : {"reasoning_content", "thinking"}) message.set(name, thinking);
}

}  // namespace strata::data
