#include "data/chat/remarks.h"

#include <algorithm>

#include "core/json_fields.h"
#include "data/chat/tool_calls.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data {
namespace {

constexpr size_t kMostSought = 128;  // calls of a message, or tools: each is a search through the text

constexpr std::string_view kLeftOut = "the chat template leaves out a message, a tool call or the tools";
constexpr std::string_view kShortened =
    "the chat template leaves out part of an earlier answer, such as its thinking";
constexpr std::string_view kQuotedAgain =
    "the chat template puts quotes around a call's arguments, since they are a string and not an object";

std::span<const Json> items_of(const Json* list) {
  if (list == nullptr || list->array() == nullptr) return {};
  return std::span(*list->array()).first(std::min(list->array()->size(), kMostSought));
}

bool names_each(std::string_view text, std::span<const Json> functions) {
  return std::ranges::all_of(
      functions, [&](const Json& item) { return has_part(text, text_at(function_of(item), "name")); });
}

// Templates trim an answer, escape it and add to it, so only the order of its visible bytes is sure to last.
bool keeps(std::string_view text, std::string_view answer) {
  answer = jinja::strip(answer);
  if (has_part(text, answer)) return true;
  size_t position = 0;
  for (const char letter : answer) {
    if (static_cast<unsigned char>(letter) <= ' ') continue;
    position = text.find(letter, position);
    if (position++ == std::string::npos) return false;
  }
  return true;
}

// SmolLM3's template obeys these in a system message, and takes them out of it.
std::string without_switches(std::string_view content) {
  std::string rest(content);
  for (const char* name : {"/no_think", "/think", "/system_override"}) rest = replace_all(rest, name, "");
  return std::string(jinja::strip(rest));
}

void check_answer(const Json& message, std::string_view turn, bool is_last,
                  std::set<std::string_view>& remarks) {
  const std::string_view content = text_at(message, "content");
  const std::span<const Json> calls = items_of(message.find("tool_calls"));
  if (calls.empty() && jinja::strip(content).empty()) remarks.insert(kEmptyTurn);
  if (!keeps(turn, content) || !keeps(turn, text_at(message, "reasoning_content")))
    remarks.insert(is_last ? kLastAnswerShortened : kShortened);
  for (const Json& call : calls) {
    const Json& arguments = member_at(function_of(call), "arguments");
    if (arguments.string() != nullptr && has_part(turn, arguments.dump())) remarks.insert(kQuotedAgain);
  }
}

}  // namespace

std::set<std::string_view> remarks_on(const Conversation& conversation, std::string_view text,
                                      std::span<const std::vector<TextSpan>> turns) {
  std::set<std::string_view> remarks;
  if (!names_each(text, items_of(&conversation.tools))) remarks.insert(kLeftOut);
  size_t position = 0;
  for (size_t i = 0; i < turns.size(); ++i) {
    const Json& message = conversation.messages[i];
    const std::string_view content = jinja::strip(text_at(message, "content"));
    const std::string_view turn =
        turns[i].empty() ? text
                         : text.substr(turns[i].front().begin, turns[i].back().end - turns[i].front().begin);
    if (!names_each(turn, items_of(message.find("tool_calls")))) remarks.insert(kLeftOut);
    if (conversation.is_trained[i]) check_answer(message, turn, i + 1 == turns.size(), remarks);
    if (content.empty() && text_at(message, "role") == "user") remarks.insert(kEmptyTurn);
    if (!turns[i].empty() || remarks.contains(kLeftOut)) continue;
    position = find_text(text, content, position);  // such as a system message, outside the loop
    if (position == std::string::npos) position = find_text(text, content);
    if (position == std::string::npos) position = find_text(text, without_switches(content));
    if (position == std::string::npos) remarks.insert(kLeftOut);
  }
  return remarks;
}

}  // namespace strata::data
