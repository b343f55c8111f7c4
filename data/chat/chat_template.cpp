// A conversation is rendered once, and the interpreter says which bytes it wrote for which message. So the
// labels are right even where a template writes a turn differently once others follow it. Only for an answer
// that is written outside any loop are the beginnings of the conversation rendered too.

#include "data/chat/chat_template.h"

#include <algorithm>
#include <ctime>

#include "core/error.h"
#include "core/hash.h"
#include "core/json_fields.h"
#include "data/chat/remarks.h"
#include "data/jinja/strings.h"
#include "data/jinja/template.h"
#include "data/token_batch.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

using jinja::Rendering;
using Spans = std::vector<TextSpan>;

constexpr int kMostUntraced = 256;  // answers in a conversation, each of which takes two more renderings

constexpr std::string_view kMarkTurns =
    "Put {% generation %} and {% endgeneration %} around each answer in it.";

std::string_view slice(std::string_view text, TextSpan span) {
  return text.substr(span.begin, span.end - span.begin);
}

Conversation first_messages(const Conversation& conversation, size_t count) {
  const auto first = conversation.messages.begin();
  return {{first, first + static_cast<ptrdiff_t>(count)}, conversation.tools, conversation.variables};
}

void extend(Spans& spans, const Rendering::Run& run) {
  if (spans.empty() || spans.back().end != run.begin) spans.push_back({run.begin, run.begin});
  spans.back().end = run.end;
}

bool is_answer(const Json& message) {
  return text_at(message, "role") == "assistant";
}

bool is_about_an_answer(const Rendering::Run& run) {
  return run.subject.dict() != nullptr &&
         std::ranges::any_of(run.subject.dict()->members, [](const auto& member) {
           const std::string *key = member.first.string(), *value = member.second.string();
           return key != nullptr && value != nullptr && *key == "role" && *value == "assistant";
         });
}

// What was written for each message. A template that marks its answers is believed.
std::vector<Spans> find_turns(const Rendering& rendering, const Json::Array& messages) {
  const bool is_marked = std::ranges::any_of(rendering.runs, &Rendering::Run::is_generated);
  std::vector<Spans> turns(messages.size());
  Spans answers;
  bool are_all_tagged = true;
  for (const Rendering::Run& run : rendering.runs) {
    const bool is_an_answer = is_marked ? run.is_generated : is_about_an_answer(run);
    if (is_an_answer) extend(answers, run);
    are_all_tagged = are_all_tagged && (run.tag() >= 0 || !is_an_answer);
    if (run.tag() >= 0 && is_an_answer == is_answer(messages[run.tag()])) extend(turns[run.tag()], run);
  }
  if (are_all_tagged || std::ranges::count_if(messages, is_answer) != std::ssize(answers)) return turns;
  for (size_t i = 0, next = 0; i < messages.size(); ++i) {  // the template made messages of its own
    if (is_answer(messages[i])) turns[i] = {answers[next++]};
  }
  return turns;
}

// What was written after the loop over the messages.
std::string text_after_loop(const Rendering& rendering) {
  if (rendering.runs.empty() || !rendering.runs.back().subject.is_undefined()) return "";
  return rendering.text.substr(rendering.runs.back().begin);
}

// Some templates write something else in its place, and some write it within their loop over the messages.
std::string generation_prompt(const Rendering& prompted, std::string_view unprompted) {
  return prompted.text.starts_with(unprompted) ? prompted.text.substr(unprompted.size())
                                               : text_after_loop(prompted);
}

Json::Object special_tokens(const Tokenizer& tokenizer, std::string NamedToken::*spelling) {
  Json::Object tokens;
  for (const NamedToken& token : tokenizer.named_tokens()) {
    if (!(token.*spelling).empty()) tokens.emplace_back(token.name, token.*spelling);
  }
  return tokens;
}

// What the template makes of each kind of message.
std::string sample_renderings(const ChatTemplate& chat) {
  const Json sample =
      Json::parse(R"({"tools": [{"type": "function", "function": {"name": "f", "description": "F",
      "parameters": {"type": "object", "properties": {}}}}], "messages": [
      {"role": "system", "content": "S"}, {"role": "user", "content": "Q"},
      {"role": "assistant", "content": "A", "reasoning_content": "R"}, {"role": "user", "content": "Q"},
      {"role": "assistant", "content": "", "reasoning_content": "R",
       "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}]},
      {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "T"}]})",
                  "a sample");
  const Json::Array& messages = *sample.find("messages")->array();
  std::string text;
  for (const auto& [first, count] : {std::pair{1, 1}, {1, 2}, {0, 4}, {0, 6}, {1, 5}}) {
    const auto begin = messages.begin() + first;
    try {
      text += chat.render({{begin, begin + count}, count > 4 ? *sample.find("tools") : Json()}, count != 2);
    } catch (const InputError&) {
      text += "refused";
    }
  }
  return text;
}

}  // namespace

// What the template writes around an answer.
struct ChatTemplate::TurnFrame {
  struct Footer {
    std::string text;
    size_t trained_bytes;
    bool has_end_token;
  };

  std::string prompt;  // the generation prompt; may be empty
  std::string header;
  std::vector<Footer> footers;  // of the last turn, then of an earlier one
  std::string end_of_sequence;
  bool is_last_open = false;  // nothing follows the last answer's footer

  bool starts_as_usual(std::string_view turn) const {
    return (!prompt.empty() && turn.starts_with(prompt)) || (!header.empty() && turn.starts_with(header));
  }

  // Some templates leave the last answer open, for a model to go on with it. This is what would end it.
  std::string_view missing_end() const {
    const Footer &last = footers.front(), &earlier = footers.back();
    return is_last_open && !last.has_end_token && earlier.has_end_token && earlier.text.starts_with(last.text)
               ? std::string_view(earlier.text)
                     .substr(last.text.size(),
                             earlier.trained_bytes - std::min(earlier.trained_bytes, last.text.size()))
               : "";
  }

  size_t header_bytes(std::string_view turn, bool is_first) const {
    for (const std::string& known : {prompt, header}) {
      const size_t found = is_first ? turn.find(known) : turn.starts_with(known) ? 0 : std::string::npos;
      if (!known.empty() && found != std::string::npos) return found + known.size();
    }
    size_t common = std::ranges::mismatch(turn, header).in1 - turn.begin();
    while (common < turn.size() && is_continuation_byte(turn[common])) --common;
    return common;
  }

  size_t trained_end(std::string_view text, TextSpan turn, bool is_last) const {
    const std::string_view written = slice(text, turn);
    const Footer& footer = is_last ? footers.front() : footers.back();
    if (!footer.has_end_token && !end_of_sequence.empty() &&
        text.substr(turn.end).starts_with(end_of_sequence))
      return turn.end + end_of_sequence.size();
    if (written.ends_with(footer.text)) return turn.end - footer.text.size() + footer.trained_bytes;
    return turn.begin + jinja::strip_right(written).size();
  }

  // The model has to write what no prompt ends with: white space, and all that follows the generation prompt.
  // That may start `before` the turn.
  void limit_header_to_prompt(std::string_view before) {
    constexpr size_t kMostBytes = 1024;
    for (size_t outside = std::min(prompt.size(), kMostBytes); outside > 0; --outside) {
      const std::string_view whole = prompt;
      if (!before.ends_with(whole.substr(0, outside)) || !header.starts_with(whole.substr(outside))) continue;
      header = whole.substr(outside);
      return;
    }
    const std::string_view visible = jinja::strip_right(prompt);
    if (jinja::strip(header).empty() || (!visible.empty() && jinja::strip_right(before).ends_with(visible)))
      header.clear();
  }

  void add_footer(std::string_view text, const Tokenizer& tokenizer) {
    for (const int32_t& id : tokenizer.encode_spans(text, {})) {
      const std::string token = tokenizer.decode({&id, 1});
      if (!tokenizer.is_added(id) || jinja::strip(token).empty() || text.find(token) == std::string::npos)
        continue;
      return footers.push_back({std::string(text), text.find(token) + token.size(), true});
    }
    const size_t visible = jinja::strip_right(text).size();
    footers.push_back({std::string(text), visible > 0 ? visible : text.size(), false});
  }
};

Json make_message(std::string_view role, std::string content) {
  return Json::Object{{"role", std::string(role)}, {"content", std::move(content)}};
}

std::chrono::year_month_day today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  return std::chrono::year(local.tm_year + 1900) / (local.tm_mon + 1) / local.tm_mday;
}

bool ChatTemplate::is_among_files_of(const Tokenizer& tokenizer) {
  return !tokenizer.chat_template("default").text.empty();
}

bool ChatTemplate::uses_date(const Tokenizer& tokenizer) {
  return (tokenizer.chat_template("default").text + tokenizer.chat_template("tool_use").text)
             .find("strftime_now") != std::string::npos;
}

std::string ChatTemplate::fingerprint(const Tokenizer& tokenizer, const ChatOptions& options) {
  const int64_t day =
      uses_date(tokenizer) ? std::chrono::sys_days(options.date).time_since_epoch().count() : 0;
  Json::Object tokens = special_tokens(tokenizer, &NamedToken::stated);
  std::string added_end;
  try {
    ChatTemplate chat(tokenizer, options);
    if (chat.frame_) added_end = chat.frame_->missing_end();
    // Checkpoints keep the fingerprint, so it has the tokens as they are stated unless that changes the text.
    const std::string text = sample_renderings(chat);
    chat.options_.variables = options.variables;
    chat.options_.variables.insert(chat.options_.variables.begin(), tokens.begin(), tokens.end());
    if (sample_renderings(chat) != text) tokens = special_tokens(tokenizer, &NamedToken::content);
  } catch (const InputError&) {
    added_end.clear();  // only a conversation needs a template that works
  }
  const Json::Array parts = {tokenizer.chat_template("default").text,
                             tokenizer.chat_template("tool_use").text, std::move(tokens), options.variables,
                             day};
  return digest(Json(parts).dump() + added_end);
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, ChatOptions options)
    : tokenizer_(tokenizer), options_(std::move(options)) {
  const auto load = [&](const std::string& name) {
    const TemplateSource source = tokenizer.chat_template(name);
    return source.text.empty() ? nullptr
                               : std::make_shared<const jinja::Template>(source.text, source.origin);
  };
  default_ = load("default");
  tool_use_ = load("tool_use");
  if (!default_) throw InputError("The model's tokenizer has no chat template.");
  const Json::Object tokens = special_tokens(tokenizer, &NamedToken::content);
  options_.variables.insert(options_.variables.begin(), tokens.begin(), tokens.end());
  try {
    frame_ = std::make_shared<const TurnFrame>(measure_frame({}));
  } catch (const InputError&) {
    frame_ = nullptr;  // a prompt needs none, and `encode` meets the error again
  }
}

Rendering ChatTemplate::run(const Conversation& conversation, bool add_generation_prompt) const {
  using jinja::Value;
  jinja::Members variables = {{"documents", jinja::None{}}};
  for (const Json::Object* list : {&options_.variables, &conversation.variables}) {
    for (const auto& [name, value] : *list) variables.emplace_back(name, Value::from_json(value));
  }
  jinja::List messages;
  for (const Json& message : conversation.messages)
    messages.push_back(Value::from_json(message, std::ssize(messages)));
  variables.emplace_back("messages", std::move(messages));
  variables.emplace_back("tools", Value::from_json(conversation.tools));
  variables.emplace_back("add_generation_prompt", add_generation_prompt);
  return (tool_use_ && !conversation.tools.is_null() ? tool_use_ : default_)
      ->render(variables, options_.date);
}

std::vector<TextSpan> ChatTemplate::text_added_by(const Conversation& conversation, size_t index,
                                                  const Rendering& whole) const {
  if (index == 0 || std::ranges::any_of(whole.runs, &Rendering::Run::is_generated)) return {};
  const auto text_of_first = [&](size_t count) {
    return count == conversation.messages.size() ? whole.text
                                                 : render(first_messages(conversation, count), false);
  };
  const std::string before = text_of_first(index), after = text_of_first(index + 1);
  if (after.size() == before.size() || !after.starts_with(before) || !whole.text.starts_with(after))
    return {};
  return {{before.size(), after.size()}};
}

ChatTemplate::TurnFrame ChatTemplate::measure_frame(const Conversation& like) const {
  Json answer = Json::Object{};
  try {
    return measure_frame(like, answer);
  } catch (const InputError&) {  // some templates insist on a field, such as the thinking, though it be empty
    answer.set("reasoning_content", "");
  }
  const auto sample = std::ranges::find_if(like.messages, is_answer);
  for (const auto& [key, value] : sample != like.messages.end() ? *sample->object() : Json::Object()) {
    if (value.string() != nullptr) answer.set(key, "");
  }
  return measure_frame(like, answer);
}

ChatTemplate::TurnFrame ChatTemplate::measure_frame(const Conversation& like, Json answer) const {
  constexpr const char* kAnswer = "An answer to measure by";
  constexpr const char* kQuestion = "A question";
  const Json question = make_message("user", kQuestion);
  answer.set("role", "assistant");
  answer.set("content", kAnswer);
  Conversation probe{{question, answer, question, answer}, like.tools, like.variables};
  const Rendering whole = run(probe, false);
  std::vector<Spans> turns = find_turns(whole, probe.messages);
  TurnFrame frame;
  for (const int index : {3, 1}) {
    const bool is_traced = !turns[index].empty();
    if (!is_traced) turns[index] = text_added_by(probe, index, whole);
    const std::string_view turn = turns[index].empty() ? "" : slice(whole.text, turns[index].back());
    const size_t content = turn.find(kAnswer);
    if (content == std::string::npos ||
        (!is_traced && (turn == kAnswer || turn.find(kQuestion) != std::string::npos)))
      throw InputError("It is not clear where the chat template writes an answer. {}", kMarkTurns);
    frame.header = turn.substr(0, content);
    frame.add_footer(turn.substr(content + std::string_view(kAnswer).size()), tokenizer_);
  }
  frame.is_last_open = turns[3].back().end == whole.text.size();
  probe.messages.pop_back();
  frame.prompt = generation_prompt(run(probe, true), run(probe, false).text);
  frame.limit_header_to_prompt(slice(whole.text, {0, turns[1].back().begin}));
  if (const auto id = tokenizer_.end_of_sequence()) frame.end_of_sequence = tokenizer_.decode({&*id, 1});
  return frame;
}

std::string ChatTemplate::render(const Conversation& conversation, bool add_generation_prompt) const {
  return run(conversation, add_generation_prompt).text;
}

std::vector<int32_t> ChatTemplate::encode_prompt(const Conversation& conversation) const {
  return tokenizer_.encode_spans(render(conversation, true), {});
}

EncodedConversation ChatTemplate::encode(const Conversation& conversation) const {
  STRATA_CHECK(conversation.is_trained.size() == conversation.messages.size());
  Rendering rendering = run(conversation, false);
  const bool is_usual =
      frame_ && conversation.variables.empty() && (!tool_use_ || conversation.tools.is_null());
  const auto frame = is_usual ? frame_ : std::make_shared<const TurnFrame>(measure_frame(conversation));
  std::vector<Spans> turns = find_turns(rendering, conversation.messages);
  int untraced = 0;
  for (size_t i = 0; i < turns.size(); ++i)
    untraced += conversation.is_trained[i] && turns[i].empty() ? 1 : 0;
  if (untraced > kMostUntraced) {
    throw InputError(
        "The chat template writes {} answers outside its loop over the messages, and the limit is {}. {}",
        untraced, kMostUntraced, kMarkTurns);
  }
  Spans trained;
  std::optional<std::string> tools_end;
  for (size_t i = 0; i < turns.size(); ++i) {
    if (!conversation.is_trained[i]) continue;
    if (turns[i].empty()) turns[i] = text_added_by(conversation, i, rendering);
    Spans turn = turns[i];
    if (turn.empty())
      throw InputError("It is not clear where the chat template writes message {}. {}", i + 1, kMarkTurns);
    const std::string_view start = slice(rendering.text, turn.front());
    if (i > 0 && text_at(conversation.messages[i - 1], "role") == "tool" && !frame->starts_as_usual(start)) {
      // Some templates close the tools' results only once they see what follows.
      if (!tools_end) tools_end = text_after_loop(run(first_messages(conversation, i), false));
      if (start.starts_with(*tools_end)) turn.front().begin += tools_end->size();
    }
    turn.front().begin += frame->header_bytes(slice(rendering.text, turn.front()), i == 0);
    const bool ends_text = turn.back().end == rendering.text.size();
    turn.back().end = frame->trained_end(rendering.text, turn.back(), i + 1 == turns.size());
    const std::string_view end = frame->missing_end();
    if (ends_text && !end.empty() && !jinja::strip_right(rendering.text).ends_with(jinja::strip(end)))
      turn.back().end = rendering.text.append(end).size();
    std::ranges::copy_if(turn, std::back_inserter(trained),
                         [](TextSpan span) { return span.begin < span.end; });
  }
  std::ranges::sort(trained, {}, &TextSpan::begin);
  for (size_t i = 1; i < trained.size(); ++i)
    trained[i - 1].end = std::min(trained[i - 1].end, trained[i].begin);

  EncodedConversation result{tokenizer_.encode_spans(rendering.text, trained)};
  result.labels.assign(result.input_ids.size(), kIgnoredLabel);
  for (const TextSpan span : trained) {
    for (size_t i = span.begin; i < span.end; ++i) result.labels[i] = result.input_ids[i];
  }
  result.remarks = remarks_on(conversation, rendering.text, turns);
  if (!trained.empty() && trained.back().end > 0 &&
      !tokenizer_.is_added(result.input_ids[trained.back().end - 1]))
    result.remarks.insert(kNoEndToken);
  return result;
}

}  // namespace strata::data
