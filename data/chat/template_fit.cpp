#include "data/chat/template_fit.h"

#include <algorithm>

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/conversation_rows.h"
#include "data/chat/tool_calls.h"
#include "data/jinja/strings.h"
#include "data/text.h"
#include "data/token_batch.h"

namespace strata::data {
namespace {

constexpr std::string_view kUseAnotherTemplate = "name a template that does in data.chat_template.";

constexpr const char* kProbeId = "call12345";

// Fields in which datasets keep a part of a message. Each is read by some templates only.
constexpr const char* kContentFields[] = {"context",   "documents", "thought",
                                          "thoughts",  "tools",     "function_calls",
                                          "functions", "tool_call", "tool_responses"};

// Some datasets list the tools in the system message too, for templates that do not.
bool names_tools(std::string_view text, const Json& tools) {
  return tools.array() != nullptr && std::ranges::all_of(*tools.array(), [&](const Json& tool) {
           return has_part(text, text_at(function_of(tool), "name"));
         });
}

// An answer with one call.
Json probe_call(const Json& arguments, const std::optional<Json>& content, const char* id) {
  Json call = as_function(Json::Object{{"name", "probe"}, {"arguments", arguments}});
  call.set("id", id);
  Json answer = Json::Object{{"role", "assistant"}};
  if (content) answer.set("content", *content);
  answer.set("tool_calls", Json::Array{call});
  return answer;
}

}  // namespace

TemplateFit::TemplateFit(const ChatTemplate& chat, const Tokenizer& tokenizer)
    : chat_(chat), thinking_([this](const Conversation& probe) { return render_or_nothing(probe); }) {
  constexpr const char* kProbeText = R"({"probe_key":  "probe_value"})";
  const Json probe_object = Json::parse(kProbeText, "");
  const auto writes_call = [&](const std::optional<Json>& content, const char* id) {
    return has_part(render_call(probe_object, content, id) + render_call(kProbeText, content, id),
                    "probe_value");
  };
  takes_empty_text_ = writes_call("", kProbeId);
  if (!writes_call(std::nullopt, kProbeId))
    empty_content_ = !takes_empty_text_ && writes_call(Json(), kProbeId) ? Json() : Json("");
  const std::optional<Json> content = takes_empty_text_ ? Json("") : empty_content_;
  needs_long_ids_ = writes_call(content, kProbeId) && !writes_call(content, "1");
  const std::string with_object = render_call(probe_object, content, kProbeId),
                    with_string = render_call(kProbeText, content, kProbeId);
  // A template that prints its arguments bare shows an object as Python does.
  writes_object_arguments_ = has_part(with_object, "probe_value") && !has_part(with_object, "{'probe_key'");
  writes_string_arguments_ = has_part(with_string, kProbeText);
  writes_thinking_with_calls_ = has_part(with_object + with_string, "probe_thought");
  writes_tools_ = has_part(with_object + with_string, "A probe");
  const std::optional<int32_t> end = tokenizer.end_of_sequence();
  call_limits_ =
      CallLimits([this](Json::Array messages,
                        bool is_prompt) { return render_or_nothing({std::move(messages)}, is_prompt); },
                 probe_call(writes_object_arguments_ ? probe_object : Json(kProbeText), content, kProbeId),
                 end ? tokenizer.decode({&*end, 1}) : "");
  try {
    const std::vector<int32_t> labels =
        chat.encode({{make_message("user", "Q"), make_message("assistant", "A")}, {}, {}, {false, true}})
            .labels;
    const auto last =
        std::find_if(labels.rbegin(), labels.rend(), [](int32_t id) { return id != kIgnoredLabel; });
    if (last == labels.rend() || !tokenizer.is_added(*last)) return;
    for (const int32_t id : {*last, end.value_or(*last)}) {
      const std::string token(jinja::strip(tokenizer.decode({&id, 1})));
      if (!token.empty()) end_tokens_.push_back(token);
    }
  } catch (const InputError&) {
    return;  // the first row meets the error again, and names its line
  }
}

std::string TemplateFit::render_or_nothing(const Conversation& conversation,
                                           bool add_generation_prompt) const {
  try {
    return chat_.render(conversation, add_generation_prompt);
  } catch (const InputError&) {
    return {};
  }
}

std::string TemplateFit::render_call(const Json& arguments, const std::optional<Json>& content,
                                     const char* id) const {
  const Json tool =
      Json::parse(R"({"name": "probe", "description": "A probe", "parameters": {"type": "object",
      "properties": {"probe_key": {"type": "string", "description": "A key"}}, "required": ["probe_key"]}})",
                  "");
  Json answer = probe_call(arguments, content, id);
  answer.set("reasoning_content", "probe_thought");
  answer.set("thinking", "probe_thought");
  return render_or_nothing({{make_message("user", "Q"), answer}, Json::Array{as_function(tool)}});
}

bool TemplateFit::set_empty_content(Json& message) const {
  const Json* content = message.find("content");
  if (message.find("tool_calls") == nullptr || !empty_content_ || !text_at(message, "content").empty() ||
      (content != nullptr && takes_empty_text_))
    return false;
  message.set("content", *empty_content_);
  return true;
}

bool TemplateFit::remove_end_token(Json& message) const {
  const std::string_view content = text_at(message, "content");
  std::string_view kept = content;
  for (size_t i = 0; i < end_tokens_.size();) {
    const std::string_view visible = jinja::strip_right(kept);
    const bool ends_with_it = visible.ends_with(end_tokens_[i]);
    if (ends_with_it) kept = visible.substr(0, visible.size() - end_tokens_[i].size());
    i = ends_with_it ? 0 : i + 1;
  }
  if (kept.size() == content.size()) return false;
  message.set("content", std::string(kept));
  return true;
}

bool TemplateFit::adjust(Conversation& conversation) const {
  bool has_changed = needs_long_ids_ && give_long_ids(conversation.messages);
  for (Json& message : conversation.messages) {
    has_changed = thinking_.join_parts(message) || has_changed;
    if (text_at(message, "role") != "assistant") continue;
    if (const std::string thinking(text_at(message, kThinkingBeforeCall)); !thinking.empty()) {
      message = without(message, {kThinkingBeforeCall});
      if (writes_thinking_with_calls_ || thinking_.writes_parts()) {
        set_thinking(message, thinking);
      } else {
        const std::string_view text = text_at(message, "content");
        message.set("content",
                    fmt::format("<think>\n{}\n</think>{}{}", thinking, text.empty() ? "" : "\n\n", text));
      }
    }
    if (!writes_thinking_with_calls_) has_changed = thinking_.move_into_content(message) || has_changed;
    const bool as_string = writes_string_arguments_ && !writes_object_arguments_;
    has_changed = set_argument_form(message, as_string, writes_string_arguments_) || has_changed;
    has_changed = set_empty_content(message) || has_changed;
    has_changed = remove_end_token(message) || has_changed;
  }
  return has_changed;
}

bool TemplateFit::may_lose(const Conversation& conversation) const {
  const bool writes_calls = writes_object_arguments_ || writes_string_arguments_;
  return (!conversation.tools.is_null() && !writes_tools_) || !call_limits_.fault_in(conversation).empty() ||
         std::ranges::any_of(conversation.messages, [&](const Json& message) {
           return (!writes_calls && message.find("tool_calls") != nullptr) ||
                  std::ranges::any_of(kContentFields,
                                      [&](const char* name) { return has_content_in(message, name); });
         });
}

void TemplateFit::refuse_lost_fields(const Conversation& conversation, const std::string& text) const {
  for (const char* name : kContentFields) {
    const auto has_it = [&](const Json& message) { return has_content_in(message, name); };
    if (std::ranges::none_of(conversation.messages, has_it)) continue;
    Conversation changed = conversation;
    for (Json& message : changed.messages) message = without(message, {name});
    if (render_or_nothing(changed) != text) continue;
    throw InputError(
        "the chat template does not write a message's field {0}. Move it into the content, set data.columns: "
        "{{ignore: [{0}]}}, or {1}",
        quote(name), kUseAnotherTemplate);
  }
}

void TemplateFit::refuse_losses(const Conversation& conversation) const {
  constexpr int kMostTries = 8;  // each is a rendering
  if (const std::string fault = call_limits_.fault_in(conversation); !fault.empty())
    throw InputError("{}", fault);
  const std::string text = chat_.render(conversation, false);
  refuse_lost_fields(conversation, text);
  Conversation changed = conversation;
  int tries = 0;
  for (size_t i = 0; i < changed.messages.size() && tries < kMostTries; ++i) {
    const Json& message = conversation.messages[i];
    const auto is_lost = [&](Json replacement) {
      ++tries;
      changed.messages[i] = std::move(replacement);
      const bool is_same = render_or_nothing(changed) == text;
      changed.messages[i] = message;
      return is_same;
    };
    if (message.find("tool_calls") != nullptr && is_lost(without(message, {"tool_calls"})))
      throw InputError("the chat template does not write the tool call of message {}. Remove the row, or {}",
                       i + 1, kUseAnotherTemplate);
    const std::string_view content = jinja::strip(text_at(message, "content"));
    if (text_at(message, "role") == "assistant" || has_part(text, content)) continue;
    Json other = message;
    other.set("content", fmt::format("Other words. {} Other words.", content));
    if (is_lost(std::move(other))) {
      throw InputError(
          "the chat template does not write message {}, whose role is {}. Move its text into another, or {}",
          i + 1, quote(text_at(message, "role")), kUseAnotherTemplate);
    }
  }
  changed.tools = {};
  if (!conversation.tools.is_null() && render_or_nothing(changed) == text &&
      !(text_at(conversation.messages.front(), "role") == "system" &&
        names_tools(text_at(conversation.messages.front(), "content"), conversation.tools)))
    throw InputError(
        "the chat template does not write the row's tools. Set data.columns: {{ignore: [tools]}}, or {}",
        kUseAnotherTemplate);
}

}  // namespace strata::data
