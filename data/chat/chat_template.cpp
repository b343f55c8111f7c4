// A conversation is rendered once, and the interpreter says which bytes it wrote for which message. So the
// labels are right even where a template writes a turn differently once others follow it. Only for an answer
// that is written outside any loop are the beginnings of the conversation rendered too.

#include "data/chat/chat_template.h"

#include <algorithm>
#include <ctime>
#include <functional>

#include "core/error.h"
#include "core/hash.h"
#include "core/json_fields.h"
#include "data/chat/remarks.h"
#include "data/chat/thinking_fit.h"
#include "data/chat/turn_frame.h"
#include "data/jinja/strings.h"
#include "data/jinja/template.h"
#include "data/text.h"
#include "data/token_batch.h"

namespace strata::data {
namespace {

using jinja::Rendering;
using Spans = std::vector<TextSpan>;

constexpr int kMostUntraced = 256;  // answers in a conversation, each of which takes two more renderings

constexpr std::string_view kResultsInAnswer = "tool_responses";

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

// Gemma 4's template also takes the results of calls from the answer that made them. With a tag, each is the
// subject of what is written for it, which then does not pass for a part of the answer.
jinja::Value tagged_message(const Json& message, int64_t tag) {
  using jinja::Value;
  if (items_at(message, kResultsInAnswer).empty()) return Value::from_json(message, tag);
  jinja::List results;
  for (const Json& result : items_at(message, kResultsInAnswer))
    results.push_back(Value::from_json(result, tag));
  jinja::Members members;
  for (const auto& [key, value] : *message.object())
    members.emplace_back(key, key == kResultsInAnswer ? Value(results) : Value::from_json(value));
  return {std::move(members), tag};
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

bool has_results(const Json& message) {
  return text_at(message, "role") == "tool" || !items_at(message, kResultsInAnswer).empty();
}

// What a template writes between the results of calls and the next answer, if that is not the usual header.
struct AfterResults {
  AfterResults(const Rendering& unprompted, const Rendering& prompted)
      : close(text_after_loop(unprompted)), prompt(generation_prompt(prompted, unprompted.text)) {}

  size_t header_bytes(std::string_view turn, const TurnFrame& frame) const {
    const size_t closed = turn.starts_with(close) ? close.size() : 0;
    turn.remove_prefix(closed);
    return closed + std::max(turn.starts_with(prompt) ? prompt.size() : 0, frame.header_bytes(turn, false));
  }

  std::string close;  // of the results, which some templates write only once they see what follows
  std::string prompt;
};

// The added token with which `text` starts, or "".
std::string opening_token(std::string_view text, const Tokenizer& tokenizer) {
  const std::vector<int32_t> ids = tokenizer.encode_spans(text, {});
  return !ids.empty() && tokenizer.is_added(ids[0]) ? tokenizer.decode({ids.data(), 1}) : "";
}

// Gives "" for messages that the template refuses.
using RenderMessages = std::function<std::string(Json::Array)>;

// For a template that ends answers with nothing: the tokens that follow one, if each role has its own.
void find_openers(TurnFrame& frame, const Json& question, const Json& answer, const RenderMessages& render,
                  const Tokenizer& tokenizer) {
  const auto opener_of = [&](const Json& next) {
    const std::string text = render({question, answer, next});
    const std::string_view content = text_at(answer, "content");
    const size_t found = text.find(content);
    if (found == std::string::npos) return std::string();
    const std::string_view rest = std::string_view(text).substr(found + content.size());
    const std::string token = opening_token(rest, tokenizer);
    return rest.starts_with(token) ? token : "";
  };
  const std::string opener = opener_of(question);
  if (jinja::strip(opener).empty() || opener == frame.end_of_sequence || opener == opener_of(answer)) return;
  frame.question_opener = opener;
  frame.result_opener = opener_of(make_message("tool", "A result"));
  if (frame.result_opener.empty()) frame.result_opener = opener;
}

// Whether the template writes `token` between the thinking and the content of a last answer.
bool closes_thinking(std::string_view token, const Json& question, Json answer,
                     const RenderMessages& render) {
  constexpr const char* kThought = "A thought to measure by";
  set_thinking(answer, kThought);
  const std::string text = render({question, answer});
  const size_t thought = text.find(kThought), content = text.find(text_at(answer, "content"), thought);
  return content != std::string::npos && has_part(text.substr(thought, content - thought), token);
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
  std::string revision;
  try {
    ChatTemplate chat(tokenizer, options);
    if (chat.frame_) revision = chat.frame_->revision();
    // Checkpoints keep the fingerprint, so it has the tokens as they are stated unless that changes the text.
    const std::string text = sample_renderings(chat);
    chat.options_.variables = options.variables;
    chat.options_.variables.insert(chat.options_.variables.begin(), tokens.begin(), tokens.end());
    if (sample_renderings(chat) != text) tokens = special_tokens(tokenizer, &NamedToken::content);
  } catch (const InputError&) {
    revision.clear();  // only a conversation needs a template that works
  }
  const Json::Array parts = {tokenizer.chat_template("default").text,
                             tokenizer.chat_template("tool_use").text, std::move(tokens), options.variables,
                             day};
  return digest(Json(parts).dump() + revision);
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
    messages.push_back(tagged_message(message, std::ssize(messages)));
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

std::string ChatTemplate::end_of_calls(const Conversation& conversation, size_t index) const {
  Conversation waiting = first_messages(conversation, index + 1);
  waiting.messages.back() = without(waiting.messages.back(), {kResultsInAnswer});
  try {
    const Rendering rendering = run(waiting, false);
    const Spans turn = find_turns(rendering, waiting.messages).back();
    if (turn.empty()) return "";
    const std::vector<int32_t> ids =
        tokenizer_.encode_spans(jinja::strip_right(slice(rendering.text, turn.back())), {});
    return !ids.empty() && tokenizer_.is_added(ids.back()) ? tokenizer_.decode({&ids.back(), 1}) : "";
  } catch (const InputError&) {
    return "";  // the template insists on the results
  }
}

TurnFrame ChatTemplate::measure_frame(const Conversation& like) const {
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

TurnFrame ChatTemplate::measure_frame(const Conversation& like, Json answer) const {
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
  frame.opening_token_bytes = opening_token(frame.header, tokenizer_).size();
  if (const auto id = tokenizer_.end_of_sequence()) frame.end_of_sequence = tokenizer_.decode({&*id, 1});

  const RenderMessages render_or_nothing = [&](Json::Array messages) {
    try {
      return render({std::move(messages), like.tools, like.variables}, false);
    } catch (const InputError&) {
      return std::string();
    }
  };
  const TurnFrame::Footer &last = frame.footers.front(), &earlier = frame.footers.back();
  const std::string earlier_end = earlier.text.substr(0, earlier.trained_bytes);
  if (frame.is_last_open && last.text.empty() && earlier.text.empty())
    find_openers(frame, question, answer, render_or_nothing, tokenizer_);
  if (last.has_end_token && earlier.has_end_token && !last.text.starts_with(earlier_end))
    frame.skips_earlier_end = closes_thinking(earlier_end, question, answer, render_or_nothing);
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
  std::optional<AfterResults> after_results;
  std::optional<std::string> calls_end;
  for (size_t i = 0; i < turns.size(); ++i) {
    if (!conversation.is_trained[i]) continue;
    if (turns[i].empty()) turns[i] = text_added_by(conversation, i, rendering);
    Spans turn = turns[i];
    if (turn.empty())
      throw InputError("It is not clear where the chat template writes message {}. {}", i + 1, kMarkTurns);
    const std::string_view start = slice(rendering.text, turn.front());
    if (i > 0 && has_results(conversation.messages[i - 1]) && !frame->starts_as_usual(start)) {
      if (!after_results) {
        const Conversation before = first_messages(conversation, i);
        after_results.emplace(run(before, false), run(before, true));
      }
      turn.front().begin += after_results->header_bytes(start, *frame);
    } else {
      turn.front().begin += frame->header_bytes(start, i == 0);
    }
    if (conversation.messages[i].find("tool_calls") != nullptr &&
        !start.ends_with(frame->footers.back().text)) {
      // Gemma 4's model ends its calls by writing the token that opens their results.
      if (!calls_end) calls_end = end_of_calls(conversation, i);
      if (std::string_view(rendering.text).substr(turn.front().end).starts_with(*calls_end) &&
          !start.ends_with(*calls_end))
        turn.front().end += calls_end->size();
    }
    const bool ends_text = turn.back().end == rendering.text.size();
    turn.back().end = frame->trained_end(rendering.text, turn.back(), i + 1 == turns.size());
    const std::string_view end = frame->missing_end();
    if (ends_text && !end.empty() && !jinja::strip_right(rendering.text).ends_with(jinja::strip(end)))
      turn.back().end = rendering.text.append(end).size();
    if (!frame->question_opener.empty()) {
      const bool calls = conversation.messages[i].find("tool_calls") != nullptr;
      if (ends_text) rendering.text += calls ? frame->result_opener : frame->question_opener;
      turn.back().end += frame->opener_bytes(std::string_view(rendering.text).substr(turn.back().end));
    }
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
