#include "data/chat/tool_calls.h"

#include <optional>

#include "core/error.h"
#include "core/hash.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/chat_template.h"
#include "data/chat/training_marks.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data {
namespace {

// Removes the first element with this tag from `text`, and gives what it held.
std::optional<std::string> take_element(std::string& text, std::string_view tag) {
  const std::string open = fmt::format("<{}>", tag), close = fmt::format("</{}>", tag);
  const size_t begin = text.find(open), end = text.find(close, begin);
  if (end == std::string::npos) return std::nullopt;
  std::string inside(
      jinja::strip(std::string_view(text).substr(begin + open.size(), end - begin - open.size())));
  text.erase(begin, end + close.size() - begin);
  return inside;
}

void add_calls(const Json& calls, CallTurn& turn) {
  for (const Json& item : calls.array() != nullptr ? *calls.array() : Json::Array(1, calls)) {
    Json call = as_function(item);
    if (call.find("function")->find("name") == nullptr)
      throw InputError("a call needs \"name\" and \"arguments\", and this is {}.", quote(item.dump()));
    turn.has_renamed_arguments = name_arguments(call) || turn.has_renamed_arguments;
    turn.calls.push_back(std::move(call));
  }
}

Json parse_call(std::string_view text) {
  if (text.starts_with("{'") || text.starts_with("[{'"))
    throw InputError("the call is written as Python prints it, not as JSON. Save it through json.dumps.");
  return Json::parse(text, "the call");
}

// As Python's json.dumps, and so a template's tojson.
std::string spaced_json(const Json& value) {
  std::string text;
  if (value.array() != nullptr) {
    for (const Json& item : *value.array()) text += (text.empty() ? "" : ", ") + spaced_json(item);
    return '[' + text + ']';
  }
  if (value.object() == nullptr) return value.dump();
  for (const auto& [name, member] : *value.object())
    text += (text.empty() ? "" : ", ") + Json(name).dump() + ": " + spaced_json(member);
  return '{' + text + '}';
}

// Null if the text holds none. Exports sometimes encode it twice.
Json object_in(const std::string& text) {
  if (jinja::strip(text).empty()) return Json::Object{};
  try {
    const Json value = Json::parse(text, "");
    return value.string() != nullptr   ? object_in(*value.string())
           : value.object() != nullptr ? value
                                       : Json();
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

Json as_function(const Json& item) {
  if (item.object() == nullptr)
    throw InputError("a tool or a call must be an object, not {}.", quote(item.dump()));
  return item.find("function") != nullptr ? item : Json::Object{{"type", "function"}, {"function", item}};
}

const Json& function_of(const Json& item) {
  const Json* wrapped = item.find("function");
  return *(wrapped != nullptr ? wrapped : &item);
}

bool name_arguments(Json& call) {
  const Json& function = function_of(call);
  if (function.object() == nullptr || function.find("name") == nullptr ||
      function.find("arguments") != nullptr)
    return false;
  for (const char* name : {"parameters", "args", "input"}) {  // as Llama, LangChain and Anthropic write
    if (function.find(name) == nullptr) continue;
    Json named = as_function(call);
    named.set("function",
              Json::Object{{"name", *function.find("name")}, {"arguments", *function.find(name)}});
    if (const Json* id = function.find("id")) named.set("id", *id);
    call = std::move(named);
    return true;
  }
  for (const auto& [name, value] : *function.object()) {
    if (value.is_null() || name == "name" || name == "id" || name == "type" || name == "index" ||
        is_known_mark(plain_name(name)))
      continue;
    throw InputError("the call has no \"arguments\", and {} would be lost. Move it into them.", quote(name));
  }
  return false;
}

CallTurn read_call_turn(const Json& content) {
  CallTurn turn;
  if (content.string() == nullptr) {
    add_calls(content, turn);
    return turn;
  }
  std::string text(jinja::strip(*content.string()));
  if (text.starts_with("<think>")) turn.thinking = take_element(text, "think").value_or("");
  text = jinja::strip(text);
  for (size_t count = 0; !text.starts_with('{') && !text.starts_with('['); ++count) {
    const std::optional<std::string> call = take_element(text, "tool_call");
    if (!call) break;
    if (count == kMostCalls)
      throw InputError("the turn has more than {} calls, which is the limit.", kMostCalls);
    add_calls(parse_call(*call), turn);
  }
  if (turn.calls.empty()) {
    size_t start = text.find('{');
    if (start == std::string::npos)
      throw InputError("the turn must hold a call as JSON, and is {}.", quote(text));
    const std::string_view before = jinja::strip_right(std::string_view(text).substr(0, start));
    if (before.ends_with('[')) start = before.size() - 1;
    add_calls(parse_call(std::string_view(text).substr(start)), turn);
    text.resize(start);
  }
  turn.text = jinja::strip(text);
  return turn;
}

bool set_argument_form(Json& message, bool as_string, bool may_stay) {
  const std::span<const Json> listed = items_at(message, "tool_calls");
  Json::Array calls(listed.begin(), listed.end());
  bool has_changed = false;
  for (Json& call : calls) {
    const bool is_wrapped = call.find("function") != nullptr;
    Json function = function_of(call);
    const Json* arguments = function.find("arguments");
    if (arguments == nullptr || (arguments->string() != nullptr) == as_string) continue;
    Json converted = as_string ? Json(spaced_json(*arguments)) : object_in(*arguments->string());
    if (converted.is_null() && may_stay) continue;
    if (converted.is_null()) {
      throw InputError("a call's \"arguments\" must be a JSON object, or a string that holds one, not {}.",
                       quote(*arguments->string()));
    }
    function.set("arguments", std::move(converted));
    is_wrapped ? call.set("function", std::move(function)) : void(call = std::move(function));
    has_changed = true;
  }
  if (has_changed) message.set("tool_calls", std::move(calls));
  return has_changed;
}

bool give_long_ids(Json::Array& messages) {
  constexpr size_t kIdLength = 9;
  bool has_changed = false;
  const auto lengthen = [&](Json& item, const char* name, std::string id) {
    if (id.size() != kIdLength) id = digest(id).substr(0, kIdLength);
    has_changed = has_changed || text_at(item, name) != id;
    item.set(name, id);
  };
  Json::Array calls;  // of the latest turn that has any
  size_t answered = 0, unnamed = 0;
  for (Json& message : messages) {
    if (const Json::Array* listed = member_at(message, "tool_calls").array()) {
      calls = *listed;
      answered = 0;
      for (Json& call : calls) {
        const std::string id(text_at(call, "id"));
        if (call.object() != nullptr)
          lengthen(call, "id", id.empty() ? fmt::format("unnamed call {}", unnamed++) : id);
      }
      message.set("tool_calls", calls);
    } else if (text_at(message, "role") == "tool") {
      std::string id(text_at(message, "tool_call_id"));
      if (id.empty() && answered < calls.size()) id = text_at(calls[answered], "id");
      ++answered;
      if (!id.empty()) lengthen(message, "tool_call_id", id);
    }
  }
  return has_changed;
}

}  // namespace strata::data
