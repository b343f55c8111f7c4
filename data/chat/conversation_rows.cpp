#include "data/chat/conversation_rows.h"

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/content_parts.h"
#include "data/chat/tool_calls.h"
#include "data/chat/training_marks.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data {
namespace {

// A role, and its plain names in files. The text of the last two roles is a call as JSON. ShareGPT's
// function_call is a turn of its own, while ms-swift's tool_call goes on with the assistant's turn before it.
constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
    {"system", "system"},
    {"user", "user human"},
    {"assistant", "assistant gpt chatgpt bot model"},
    {"tool", "tool observation function functionresponse functionresult toolresponse toolresult tooloutput"},
    {"ipython", "ipython"},
    {"developer", "developer"},
    {"environment", "environment"},
    {"function_call", "functioncall"},
    {"tool_call", "toolcall toolcalls tooluse"}};

std::string show(const Json& value) {
  return quote(value.dump());
}

std::string optional_text(const Json& row, std::string_view name) {
  const Json* value = row.find(name);
  return value != nullptr ? as_text(*value, name) : "";
}

// Tables keep lists and objects as JSON in a string.
Json unpack(const Json* value, std::string_view name) {
  if (value == nullptr) return {};
  if (value->string() == nullptr) return *value;
  if (value->string()->starts_with("[{'") || value->string()->starts_with("{'")) {
    throw InputError(
        "\"{}\" is written as Python prints it, not as JSON. Save the column through json.dumps, or "
        "the table as JSON Lines or Parquet.",
        name);
  }
  return value->string()->empty() ? Json()
                                  : Json::parse(*value->string(), fmt::format("the text in \"{}\"", name));
}

Json::Array as_list(const Json* value, std::string_view name) {
  const Json list = unpack(value, name);
  if (!list.is_null() && list.array() == nullptr)
    throw InputError("\"{}\" must be a list, not {}.", name, show(list));
  return list.is_null() ? Json::Array() : *list.array();
}

// Whether the marks on a message, a part or a call let it be trained.
bool marks_allow_loss(const Json& item) {
  bool is_allowed = true;
  for (size_t i = 0; item.object() != nullptr && i < item.object()->size(); ++i) {
    const auto& [name, value] = (*item.object())[i];
    if (plain_name(name) == "metadata") is_allowed = marks_allow_loss(value) && is_allowed;
    // Axolotl's name for it. Only on a row may a label be a class.
    const TrainingMark mark = read_mark(name == "label" && is_truth_value(value) ? "train" : name, value);
    if (mark == TrainingMark::unclear) {
      throw InputError("\"{}\" is {}, which is not supported. Give a whole answer a \"weight\" of 0 or 1{}.",
                       name, show(value),
                       is_known_mark(plain_name(name))
                           ? ""
                           : ", or list a message's field in data.columns: {ignore: [NAME]}");
    }
    is_allowed = is_allowed && mark != TrainingMark::not_trained;
  }
  return is_allowed;
}

// An answer is trained whole or not at all, so its parts have to agree.
bool asks_for_loss(const Json& message) {
  int64_t trained = 0, masked = 0;
  for (const char* name : {"content", "tool_calls"}) {
    if (const Json::Array* parts = member_at(message, name).array()) {
      for (const Json& part : *parts) ++(marks_allow_loss(part) ? trained : masked);
    } else if (!text_at(message, name).empty()) {
      ++trained;
    }
  }
  if (!marks_allow_loss(message)) return false;
  if (trained > 0 && masked > 0) {
    throw InputError(
        "a part of the answer is marked as not to be trained, and an answer is trained whole. Remove that "
        "part, give it a message of its own with \"weight\": 0, or give the row as \"input_ids\" and "
        "\"labels\".");
  }
  return masked == 0;
}

// The only marks that cache format 3 followed.
bool has_first_marks(const Json& message) {
  return std::ranges::any_of(std::array{"weight", "train", "training", "loss"}, [&](const char* name) {
    return message.find(name) != nullptr && as_flag(*message.find(name)) == false;
  });
}

class Builder {
 public:
  explicit Builder(const RowOptions& options) : options_(options) {}

  void add(std::string_view role, std::string content) {
    result.messages.push_back(make_message(role, std::move(content)));
    result.is_trained.push_back(role == "assistant");
  }

  void add_list(const Json::Array& messages, std::string_view name) {
    for (const Json& message : messages) {
      try {
        add_message(message);
      } catch (const InputError& problem) {
        throw InputError("{}[{}]: {}", name, &message - messages.data(), problem.what());
      }
    }
  }

  // Whether a prompt or a completion is a list of messages. In a table that is a string like any other text,
  // so it is known by its first key.
  bool messages_in(const Json& value) const {
    const std::string* text = value.string();
    if (text == nullptr || !text->starts_with("[{") || text->size() < 3) return value.array() != nullptr;
    const std::string key = name_of(text->substr(3, text->find((*text)[2], 3) - 3));
    return key == "role" || key == "content";
  }

  void add_completion(const Json& prompt, const Json& completion) {
    const bool is_listed = messages_in(prompt);
    is_listed ? add_list(as_list(&prompt, "prompt"), "prompt") : add("user", as_text(prompt, "prompt"));
    result.is_trained.assign(result.messages.size(), false);
    // After a plain prompt, JSON with roles in it is what the model is to write.
    if (completion.array() == nullptr && !(is_listed && messages_in(completion)))
      return add("assistant", as_text(completion, "completion"));
    add_list(as_list(&completion, "completion"), "completion");
  }

  Conversation result;
  bool is_revised = false;

 private:
  std::string name_of(const std::string& key) const {
    for (const char* name : {"role", "content"}) {
      const auto renamed = options_.columns.find(name);
      if (renamed != options_.columns.end() && is_same_name(key, renamed->second)) return name;
    }
    for (const char* name :
         {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "weight"}) {
      if (is_same_name(key, name)) return name;
    }
    return is_same_name(key, "from") ? "role" : is_same_name(key, "value") ? "content" : key;
  }

  std::string role_of(const std::string& written) {
    const std::string plain = plain_name(written);
    const auto* usual =
        std::ranges::find_if(kRoles, [&](const auto& role) { return is_among(role.second, plain); });
    const bool is_known = usual != std::end(kRoles);
    for (const auto& [role, name] : options_.roles) {
      if (!is_same_name(written, name)) continue;
      // The assistant does speak in a call, but not in bare JSON.
      if (role != "assistant" || !is_known || !usual->first.ends_with("_call")) return role;
      is_revised = true;
    }
    if (is_known) return std::string(usual->first);
    throw InputError(
        "the role {0} is not known. Say which it is, as in data.roles: {{user: {0}}}. The choices are "
        "system, user, assistant, tool_call for a call as JSON, and tool for its result.",
        quote(written));
  }

  void read_calls(Json& message, const Json& content) {
    CallTurn turn = read_call_turn(content);
    is_revised = is_revised || turn.has_renamed_arguments;
    if (!turn.thinking.empty()) message.set(kThinkingBeforeCall, std::move(turn.thinking));
    message.set("tool_calls", std::move(turn.calls));
    message.set("content", std::move(turn.text));
  }

  // Adds calls to the answer before them, if that loses nothing.
  bool continue_answer(const Json& message, bool is_trained) {
    if (result.messages.empty() || text_at(result.messages.back(), "role") != "assistant" ||
        result.is_trained.back() != is_trained || !text_at(message, "content").empty() ||
        message.find(kThinkingBeforeCall) != nullptr || message.find("thinking") != nullptr)
      return false;
    Json::Array calls = as_list(result.messages.back().find("tool_calls"), "tool_calls");
    std::ranges::copy(*message.find("tool_calls")->array(), std::back_inserter(calls));
    if (calls.size() > kMostCalls)
      throw InputError("the turn has more than {} calls, which is the limit.", kMostCalls);
    result.messages.back().set("tool_calls", std::move(calls));
    return true;
  }

  Json with_usual_names(const Json& written) const {
    constexpr size_t kMostFields = 64;
    if (written.object() == nullptr || written.object()->size() > kMostFields)
      throw InputError("a message must be an object with \"role\" and \"content\", not {}.", show(written));
    Json message = Json::Object{};
    for (const auto& [key, value] : *written.object()) {
      const std::string name = name_of(key);
      // Exports give every message an empty list of calls, which some templates take for a call.
      if (value.is_null() || (name == "tool_calls" && as_list(&value, name).empty())) continue;
      // A row's own "content" or "weight" may be ignored, and its messages still need theirs.
      const bool is_needed = name == "role" || name == "content" || is_known_mark(plain_name(name));
      if (!is_needed && options_.ignores(key)) continue;
      if (message.find(name) != nullptr) throw InputError("two fields give \"{}\". Keep one.", name);
      message.set(name, value);
    }
    for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {  // as `transformers` does
      if (message.find(name) == nullptr) continue;
      if (message.find("thinking") == nullptr) message.set("thinking", Json(*message.find(name)));
      message.set("reasoning_content", Json(*message.find(name)));
      break;
    }
    return message;
  }

  void add_message(const Json& written) {
    Json message = with_usual_names(written);
    const auto require = [&](std::string_view name) -> const Json& {
      if (message.find(name) != nullptr) return *message.find(name);
      throw InputError("{0} has no \"{1}\". If it has another name, set data.columns: {{{1}: NAME}}.",
                       show(written), name);
    };
    std::string role = role_of(as_text(require("role"), "role"));
    const bool continues_answer = role == "tool_call";
    if (role.ends_with("_call")) {
      if (message.find("tool_calls") == nullptr || !text_at(message, "content").empty())
        read_calls(message, Json(require("content")));
      role = "assistant";
    }
    if (const Json* call = message.find("function_call")) {  // OpenAI's older form
      if (message.find("tool_calls") != nullptr)
        throw InputError("the message has both \"function_call\" and \"tool_calls\". Keep one.");
      message.set("tool_calls", read_call_turn(*call).calls);
    }
    refuse_media_in(message);
    if (const Json* listed = message.find("tool_calls")) {
      Json::Array calls = as_list(listed, "tool_calls");
      for (Json& call : calls) is_revised = name_arguments(call) || is_revised;
      message.set("tool_calls", std::move(calls));
    }
    const bool is_trained = role == "assistant" && asks_for_loss(message);
    is_revised = is_revised || (role == "assistant" && !is_trained && !has_first_marks(message));
    if (continues_answer && continue_answer(message, is_trained)) return;
    const bool may_be_data = may_hold_data(role);
    if (message.find("content") != nullptr ||
        (message.find("tool_calls") == nullptr && message.find("tool_responses") == nullptr)) {
      const Json& content = require("content");
      if (!may_be_data && content.array() != nullptr) {
        message.set("content", read_parts(*content.array()));
      } else if (!may_be_data) {
        as_text(content, "content");
      }
    }
    result.is_trained.push_back(is_trained);
    message.set("role", std::move(role));
    result.messages.push_back(std::move(message));
  }

  const RowOptions& options_;
};

void add_alpaca(const Json& row, Builder& builder) {
  for (const Json& pair : as_list(row.find("history"), "history")) {
    if (pair.array() == nullptr || pair.array()->size() != 2)
      throw InputError("\"history\" must hold pairs of a question and an answer, not {}.", show(pair));
    builder.add("user", as_text(pair.array()->front(), "history"));
    builder.add("assistant", as_text(pair.array()->back(), "history"));
  }
  const std::string instruction = optional_text(row, "instruction"), input = optional_text(row, "input");
  builder.add("user", instruction + (instruction.empty() || input.empty() ? "" : "\n") + input);
  builder.add("assistant", optional_text(row, "output"));
}

void add_system(const std::string& text, Conversation& conversation) {
  if (text.empty()) return;
  Json::Array& messages = conversation.messages;
  if (optional_text(messages.front(), "role") != "system") {
    messages.insert(messages.begin(), make_message("system", text));
    conversation.is_trained.insert(conversation.is_trained.begin(), false);
  } else if (optional_text(messages.front(), "content") != text) {
    throw InputError("the row has both \"system\" and another system message. Keep one.");
  }
}

}  // namespace

const std::string& as_text(const Json& value, std::string_view name) {
  if (value.string() == nullptr) throw InputError("\"{}\" must be a string, not {}.", name, show(value));
  return *value.string();
}

bool may_hold_data(std::string_view role) {
  return role == "tool" || role == "ipython";
}

bool has_content_in(const Json& message, std::string_view name) {
  return message.find(name) != nullptr && message.find(name)->dump().size() > 2;
}

bool has_message_lists(const Json& row, const RowOptions& options) {
  return row.find("completion")->array() != nullptr || Builder(options).messages_in(*row.find("prompt"));
}

bool join_input(Json& row, const RowOptions& options) {
  if (row.find("input") == nullptr) return false;
  const std::string input = optional_text(row, "input");
  row = without(row, {"input"});
  const Json& prompt = *row.find("prompt");
  if (Builder(options).messages_in(prompt)) {
    if (std::ranges::any_of(as_list(&prompt, "prompt"), [&](const Json& message) {
          return quotes_input(text_at(message, "content"), jinja::strip(input));
        }))
      return false;
    throw InputError(
        "the field 'input' would be lost beside a prompt of messages. Move it into one, or set data.columns: "
        "{{ignore: [input]}}.");
  }
  const std::string& text = as_text(prompt, "prompt");
  if (quotes_input(text, jinja::strip(input))) return false;
  row.set("prompt", text + (text.empty() ? "" : "\n") + input);
  return true;
}

Conversation to_conversation(const Json& row, ConversationForm form, const RowOptions& options,
                             bool* is_revised) {
  Builder builder(options);
  Conversation& result = builder.result;
  if (form == ConversationForm::alpaca) {
    add_alpaca(row, builder);
  } else if (form == ConversationForm::completion) {
    builder.add_completion(*row.find("prompt"), *row.find("completion"));
  } else {
    for (const char* name : {"messages", "conversations", "conversation"})
      builder.add_list(as_list(row.find(name), name), name);
  }
  if (result.messages.empty()) throw InputError("the conversation has no messages. Remove the row.");
  add_system(optional_text(row, "system"), result);
  Json::Array tools = as_list(row.find("tools"), "tools");
  if (row.find("messages") == nullptr) std::ranges::transform(tools, tools.begin(), as_function);
  if (!tools.empty()) result.tools = std::move(tools);
  const Json variables = unpack(row.find("chat_template_kwargs"), "chat_template_kwargs");
  if (variables.object() != nullptr) {
    result.variables = *variables.object();
  } else if (!variables.is_null()) {
    throw InputError("\"chat_template_kwargs\" must be an object, not {}.", show(variables));
  }
  if (is_revised != nullptr && builder.is_revised) *is_revised = true;
  return std::move(result);
}

void for_each_sample(Conversation conversation, AssistantTurns turns,
                     const std::function<void(const Conversation&)>& on_sample) {
  std::vector<bool>& is_trained = conversation.is_trained;
  const auto last = std::find(is_trained.rbegin(), is_trained.rend(), true);
  if (turns == AssistantTurns::all || last == is_trained.rend()) return on_sample(conversation);
  if (turns == AssistantTurns::last) std::fill(last + 1, is_trained.rend(), false);
  Conversation sample{{}, conversation.tools, conversation.variables};
  for (size_t i = 0; i < is_trained.size(); ++i) {
    sample.messages.push_back(std::move(conversation.messages[i]));
    sample.is_trained.push_back(is_trained[i]);
    if (is_trained[i]) on_sample(sample);
    sample.is_trained.back() = false;
  }
}

}  // namespace strata::data
