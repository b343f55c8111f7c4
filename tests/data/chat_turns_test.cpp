// Templates that do not write each answer straight from a loop over the messages.

#include <fmt/format.h>

#include "core/hash.h"
#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

std::string rounds(int count) {
  Json::Array messages;
  for (int i = 1; i <= count; ++i) {
    messages.emplace_back(Json::Object{{"role", "user"}, {"content", fmt::format("Q{}", i)}});
    messages.emplace_back(Json::Object{{"role", "assistant"}, {"content", fmt::format("A{}", i)}});
  }
  return Json(Json::Object{{"messages", std::move(messages)}}).dump();
}

constexpr const char* kJoinedAtTheEnd =
    "{% set n = namespace(all=[]) %}{% for m in messages %}{% set n.all = n.all + ['<s>' ~ m.content ~ "
    "'</s>'] %}"
    "{% endfor %}{{ n.all | join }}";

TEST(ChatTurns, AreFoundWhereverTheyAreWritten) {
  const std::string cases[][2] = {
      // Gathered in a namespace, with the last answer written another way, and trimmed.
      {"{% set n = namespace(out=' S;') %}{% for i in range(messages | length) %}{% set m = messages[i] %}"
       "{% set n.out = n.out ~ m.role[0] ~ ':' %}{% if loop.last and i is odd %}{% set n.out = n.out ~ '[]' "
       "%}{% endif %}"
       "{% set n.out = n.out ~ m.content ~ '</s>\\n' %}{% endfor %}"
       "{% if add_generation_prompt %}{% set n.out = n.out ~ 'a:' %}{% endif %}{{ '<s>' ~ n.out | trim }}",
       "<s>S;u:Q1</s>\na:«A1</s>»\nu:Q2</s>\na:«[]A2</s>»"},
      // The last answer is kept back, and written after the loop.
      {"{% set n = namespace(last='') %}{% for m in messages %}{% if loop.last and m.role == 'assistant' %}"
       "{% set n.last = m.content %}{% else %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endif %}{% endfor %}"
       "{% if n.last or add_generation_prompt %}<s>a:[{% endif %}{% if n.last %}]{{ n.last }}</s>{% endif %}",
       "<s>u:Q1</s><s>a:«A1</s>»<s>u:Q2</s><s>a:[«]A2</s>»"},
      {"{% macro all() %}{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% endmacro %}{{ all() }}",
       "<s>Q1</s><s>«A1</s>»<s>Q2</s><s>«A2</s>»"},
      {kJoinedAtTheEnd, "<s>Q1</s><s>«A1</s>»<s>Q2</s><s>«A2</s>»"},
  };
  for (const auto& test : cases) EXPECT_EQ(ChatFolder(test[0], "gpt2").marked_row(rounds(2)), test[1]);
}

TEST(ChatTurns, EndEvenIfTheTemplateLeavesTheLastOpen) {
  const std::string source =
      "{% for m in messages %}<s>{{ m.content }}{{ '</s>;' if not loop.last }}{% endfor %}";
  ChatFolder folder(source, "gpt2");
  EXPECT_EQ(folder.marked_row(rounds(2)), "<s>Q1</s>;<s>«A1</s>»;<s>Q2</s>;<s>«A2</s>»");
  // The first release gave other ids, under this fingerprint.
  const Json old =
      Json::Array{source, "", Json::Object{{"bos_token", "<s>"}, {"eos_token", "</s>"}}, Json::Object{}, 0};
  EXPECT_NE(ChatTemplate::fingerprint(*folder.tokenizer, {}), digest(old.dump()));
}

constexpr const char* kQuestionTurn = R"({"role": "user", "content": "Q"})";
constexpr const char* kAnswerTurn = R"({"role": "assistant", "content": "A", "thinking": "T"})";
constexpr const char* kCallTurn =
    R"({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]})";
constexpr const char* kResultTurn = R"({"role": "tool", "content": "R"})";

std::string row_with(std::initializer_list<const char*> messages) {
  std::string list;
  for (const char* message : messages) list.append(list.empty() ? "" : ",").append(message);
  return R"({"messages": [)" + list + "]}";
}

// Whether the first release, which gave other labels, would find its cache and checkpoints valid.
bool has_first_fingerprint(const ChatFolder& folder) {
  const Json old = Json::Array{folder.tokenizer->chat_template("default").text, "",
                               Json::Object{{"bos_token", "<s>"}, {"eos_token", "</s>"}}, Json::Object{}, 0};
  return ChatTemplate::fingerprint(*folder.tokenizer, {}) == digest(old.dump());
}

// As in GLM's template.
TEST(ChatTurns, EndWithTheNextRolesTokenIfTheyHaveNoEnd) {
  ChatFolder folder(
      "{% for m in messages %}{{ {'user': '<s>', 'assistant': '<tool_call>', 'tool': '<tool>'}[m.role] }}"
      "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
      "{{ '<tool_call>' if add_generation_prompt }}");
  const std::string call = R"(<s>Q<tool_call>«{"name": "f", "arguments": {}}<tool>»)";
  EXPECT_EQ(folder.marked_row(rounds(2)), "<s>Q1<tool_call>«A1<s>»Q2<tool_call>«A2<s>»");
  EXPECT_EQ(folder.marked_row(row_with({kQuestionTurn, kCallTurn})), call);
  EXPECT_EQ(folder.marked_row(
                row_with({kQuestionTurn, kCallTurn, kResultTurn, kAnswerTurn, kAnswerTurn, kQuestionTurn})),
            call + "R<tool_call>«A»<tool_call>«A<s>»Q");
  EXPECT_FALSE(has_first_fingerprint(folder));

  ChatFolder same_for_all("{% for m in messages %}<s>{{ m.content }}{% endfor %}");
  EXPECT_EQ(same_for_all.marked_row(rounds(2)), "<s>Q1<s>«A1»<s>Q2<s>«A2»");
  EXPECT_TRUE(has_first_fingerprint(same_for_all));
}

// As in gpt-oss's template, with <tool> for <|end|>, </s> for <|return|> and <tool_call> for <|call|>.
std::string channel_template(std::string_view end_of_thinking) {
  return "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.tool_calls %}{{ m.tool_calls[0].function | "
         "tojson }}"
         "<tool_call>{% elif m.role == 'assistant' and loop.last %}{% if m.thinking %}{{ m.thinking }}" +
         std::string(end_of_thinking) +
         "{% endif %}{{ m.content }}</s>{% else %}{{ m.content }}<tool>{% endif %}{% endfor %}"
         "{{ '<s>a:' if add_generation_prompt }}";
}

TEST(ChatTurns, AreNotTrainedToEndWithTheTokenThatClosesThinking) {
  ChatFolder folder(channel_template("<tool><s>a:")), other(channel_template(";"));
  const std::string row = row_with({kQuestionTurn, kAnswerTurn, kQuestionTurn, kAnswerTurn});
  EXPECT_EQ(folder.marked_row(row), "<s>u:Q<tool><s>a:«A»<tool><s>u:Q<tool><s>a:«T<tool><s>a:A</s>»");
  EXPECT_EQ(folder.marked_row(row_with({kQuestionTurn, kCallTurn, kResultTurn})),
            R"(<s>u:Q<tool><s>a:«{"name": "f", "arguments": {}}<tool_call>»<s>t:R<tool>)");
  EXPECT_FALSE(has_first_fingerprint(folder));
  EXPECT_EQ(other.marked_row(row), "<s>u:Q<tool><s>a:«A<tool>»<s>u:Q<tool><s>a:«T;A</s>»");
  EXPECT_TRUE(has_first_fingerprint(other));
}

TEST(ChatTurns, AreRefusedIfOnlyTheFirstCallIsWritten) {
  constexpr const char* kTwoCalls = R"({"role": "assistant", "content": "", "tool_calls": [
      {"function": {"name": "f", "arguments": {"a": 1}}}, {"function": {"name": "f", "arguments": {"a": 2}}}]})";
  std::string row = row_with({kQuestionTurn, kTwoCalls});
  std::erase(row, '\n');
  EXPECT_TRUE(
      ChatFolder(channel_template("")).refuses("a.jsonl", row, {"a.jsonl:1", "message 2", "2 tool calls"}));
}

// As in the first templates of DeepSeek-V3 and R1.
TEST(ChatTurns, AreRefusedIfTheirCallsLackAnEndOrAHeader) {
  const auto with = [](const std::string& opens, const std::string& ends) {
    return "{% set n = namespace(called=false) %}{% for m in messages %}{% if not m.tool_calls %}"
           "<s>{{ m.role[0] }}:{{ m.content }}</s>{% else %}{{ '<s>a:' if " +
           opens +
           " }}{% set n.called = true %}{% for call in m.tool_calls %}{{ call.function | tojson }}{{ '</s>' "
           "if " +
           ends + " }}{% endfor %}{% endif %}{% endfor %}{{ '<s>a:' if add_generation_prompt }}";
  };
  const std::string once = row_with({kQuestionTurn, kCallTurn});
  const std::string twice = row_with({kQuestionTurn, kCallTurn, kResultTurn, kCallTurn});
  const std::string call = R"(<s>a:«{"name": "f", "arguments": {}}</s>»)";
  EXPECT_EQ(ChatFolder(with("true", "loop.last")).marked_row(twice),
            "<s>u:Q</s>" + call + "<s>t:R</s>" + call);
  EXPECT_TRUE(
      ChatFolder(with("true", "not loop.first")).refuses("a.jsonl", once, {"a.jsonl:1", "message 2"}));
  ChatFolder opens_once(with("not n.called", "loop.last"));
  EXPECT_EQ(opens_once.marked_row(once), "<s>u:Q</s>" + call);
  EXPECT_TRUE(opens_once.refuses("b.jsonl", twice, {"b.jsonl:1", "message 4"}));
}

TEST(ChatTurns, StartAfterTheCloseOfTheToolsResults) {
  ChatFolder folder(
      "{% set n = namespace(open=false) %}{% for m in messages %}{% if m.role == 'tool' %}({{ m.content }}"
      "{% else %}{{ ')' if n.open }}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endif %}{% set n.open = m.role "
      "== 'tool' %}"
      "{% endfor %}{{ ')' if n.open }}{{ '<s>a:' if add_generation_prompt }}",
      "gpt2");
  EXPECT_EQ(folder.marked_row(
                R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"},)"
                R"({"role": "tool", "content": "T"}, {"role": "assistant", "content": "B"}]})"),
            "<s>u:Q</s><s>a:«A</s>»(T)<s>a:«B</s>»");
}

TEST(ChatTurns, AreFoundInATemplateThatInsistsOnAField) {
  for (const std::string field : {"reasoning_content", "think"}) {
    std::string head =
        "{% for m in messages %}<s>{% if m.role != 'assistant' %}{{ m.content }}{% elif m." + field;
    head += " is not string %}{{ raise_exception('Think') }}{% else %}{% generation %}[{{ m.";
    head += field;
    ChatFolder folder(
        head +
            " }}]{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}"
            "{{ dict(call.function.arguments | items | list) }}{% endfor %}</s>{% endgeneration %}{% endif "
            "%}{% endfor %}"
            "{{ '<s>[' if add_generation_prompt }}",
        "gpt2");
    const std::string start =
        R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", ")" + field + R"(": "T", )";
    EXPECT_EQ(folder.marked_row(start + R"("content": "A"}]})"), "<s>Q<s>[«T]A</s>»");
    EXPECT_EQ(folder.marked_row(
                  start + R"("tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": 1}"}}]}]})"),
              "<s>Q<s>[«T]f{'a': 1}</s>»");
  }
}

TEST(ChatTurns, AreNeverGuessed) {
  for (const char* source : {
           // A question is written only once it has its answer.
           "{% for pair in messages | map(attribute='content') | batch(2) if pair[1] %}<s>{{ pair | "
           "join(':') }}</s>{% endfor %}",
           // An answer changes what comes before it.
           "{{ messages | length }}{% for text in messages | map(attribute='content') %}<s>{{ text }}</s>{% "
           "endfor %}",
       }) {
    EXPECT_TRUE(ChatFolder(source, "gpt2").refuses("a.jsonl", rounds(2), {"a.jsonl:1", "{% generation %}"}));
  }
  EXPECT_TRUE(ChatFolder(kJoinedAtTheEnd, "gpt2").refuses("a.jsonl", rounds(257), {"a.jsonl:1", "256"}));
}

}  // namespace
}  // namespace strata
