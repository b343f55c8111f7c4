// The results of calls within an answer's turn, thinking as a part of the content, and media.

#include <fmt/format.h>

#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

constexpr const char* kQuestion = R"({"role": "user", "content": "Q"})";
constexpr const char* kCallFields =
    R"("role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}])";

// In Mistral's way.
constexpr const char* kReadsParts =
    "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content "
    "%}"
    "{{ '(' ~ part.thinking ~ ')' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor "
    "%}</s>{% endfor %}";

std::string after_question(const std::string& messages) {
  return fmt::format(R"({{"messages": [{}, {}]}})", kQuestion, messages);
}

TEST(ChatResults, AreNotTrainedWithinTheAnswersTurnButTheTokenThatAsksForThemIs) {
  const std::string call = fmt::format("{{{}}}", kCallFields),
                    result = R"(, {"role": "tool", "content": "R"})",
                    with_result =
                        fmt::format(R"({{{}, "tool_responses": [{{"response": "R"}}]}})", kCallFields),
                    answer = R"(, {"role": "assistant", "content": "A", "reasoning_content": "T"})";
  const std::string cases[][2] = {
      {call, ""},
      {call + result, "R;"},
      {call + result + result + answer, "R;<tool>R;[«T]A</s>»"},  // the prompt opens the thinking
      {with_result + answer, "R;[«T]A</s>»"},
      {call + result + ", " + call + result, "R;«<tool_call>f{}<tool>»R;"},
      // It starts as the header does.
      {call + result + R"(, {"role": "assistant", "content": "<b>"})", "R;«<b></s>»"},
  };
  ChatFolder folder(template_fixture("one_turn"));
  for (const auto& [messages, rest] : cases)
    EXPECT_EQ(folder.marked_row(after_question(messages)),
              "<s>user:Q</s><s>assistant:«<tool_call>f{}<tool>»" + rest);
  EXPECT_TRUE(folder.reporter.notices.empty());
  EXPECT_TRUE(ChatFolder(kReadsParts)
                  .refuses("a.jsonl", after_question(with_result), {"a.jsonl:1", "tool_responses"}));
}

TEST(ChatThinking, GoesWhereTheTemplateReadsIt) {
  ChatFolder parts(kReadsParts), field(template_fixture("one_turn"));
  for (
      const char* answer : {
          R"("reasoning_content": "T", "content": "A")",
          R"("content": [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}])",
          R"("content": [{"type": "thinking", "thinking": [{"type": "text", "text": "T"}], "closed": true}, "A</s>"])",
      }) {
    const std::string row = after_question(fmt::format(R"({{"role": "assistant", {}}})", answer));
    EXPECT_EQ(parts.marked_row(row), "<s>Q</s><s>«(T)A</s>»") << answer;
    EXPECT_EQ(field.marked_row(row), "<s>user:Q</s><s>assistant:«[T]A</s>»") << answer;
  }
  EXPECT_EQ(
      parts.marked_row(after_question(
          R"({"role": "function_call", "content": "<think>T</think>{\"name\": \"f\", \"arguments\": {}}"})")),
      "<s>Q</s><s>«(T)f{}</s>»");
  EXPECT_TRUE(parts.reporter.notices.empty());

  const std::string system =
      R"({"messages": [{"role": "system", "content": ["a", {"type": "thinking", "thinking": "b"}, "c"]},)"
      R"( {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})";
  EXPECT_EQ(parts.marked_row(system), "<s>a(b)c</s><s>Q</s><s>«A</s>»");
  EXPECT_TRUE(field.refuses("a.jsonl", system, {"a.jsonl:1", "thinking", "'system'"}));
  const char* wrong[][2] = {
      {R"("content": [{"type": "thinking", "thinking": "T", "closed": false}])", "not closed"},
      {R"("content": [{"type": "thinking", "thinking": "T"}], "reasoning": "U")", "Keep one"},
      {R"("content": [{"type": "thinking"}])", "\"thinking\" must be a string"}};
  for (const auto& [answer, message] : wrong)
    EXPECT_TRUE(parts.refuses("a.jsonl",
                              after_question(fmt::format(R"({{"role": "assistant", {}}})", answer)),
                              {"a.jsonl:1", message}));
}

TEST(ChatThinking, IsNotGivenToATemplateThatPrintsUnknownParts) {
  ChatFolder folder(
      "{% for m in messages %}<s>{% for part in [m.content] if part is string %}{{ part }}{% else %}"
      "{% for part in m.content %}{{ part.text or part | tojson }}{% endfor %}{% endfor %}</s>{% endfor %}");
  EXPECT_EQ(folder.marked_row(after_question(R"({"role": "assistant", "content": "A", "thinking": "T"})")),
            "<s>Q</s><s>«A</s>»");
  EXPECT_TRUE(mentions(folder.reporter.notices.at(0), {"thinking"}));
}

TEST(ChatThinking, IsTrainedFromTheEndOfThePromptThoughTheTemplateMarksMore) {
  ChatFolder folder(
      "{% for m in messages %}<s>{% if m.role == 'user' %}{{ m.content }}{% else %}a:{% generation %}"
      "{{ '[' ~ m.thinking ~ ']' if m.thinking }}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor "
      "%}"
      "{{ '<s>a:[' if add_generation_prompt }}");
  EXPECT_EQ(folder.marked_row(after_question(R"({"role": "assistant", "content": "A", "thinking": "T"})")),
            "<s>Q<s>a:[«T]A</s>»");
}

TEST(ChatThinking, IsSwitchedOffInASystemMessageWithoutANotice) {
  ChatFolder folder(
      "{{ messages[0].content.replace('/no_think', '') if messages[0].role == 'system' }}"
      "{% for m in messages if m.role != 'system' %}<s>{{ m.content }}</s>{% endfor %}");
  EXPECT_EQ(folder.marked_row(R"({"system": "Be brief./no_think", "prompt": "Q", "completion": "A"})"),
            "Be brief.<s>Q</s><s>«A</s>»");
  EXPECT_TRUE(folder.reporter.notices.empty());
}

TEST(Chat, PassesOnTheRoleOfOlmosTools) {
  ChatFolder folder("{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}");
  EXPECT_EQ(folder.marked_row(after_question(
                R"({"role": "environment", "content": "R"}, {"role": "assistant", "content": "A"})")),
            "<s>user:Q</s><s>environment:R</s><s>assistant:«A</s>»");
}

TEST(Media, AreRefusedWithTheirLine) {
  ChatFolder folder(kReadsParts);
  const auto refuses = [&](const std::string& row, const std::string& name) {
    return folder.refuses("a.jsonl", "{\"text\": \"a\"}\n" + row, {"a.jsonl:2: ", name, "text alone"});
  };
  for (const char* role : {"system", "user", "assistant", "tool"}) {
    for (const char* name : {"image", "image_url", "input_image", "audio", "input_audio", "video"}) {
      for (const std::string& field : {fmt::format(R"("content": [{{"type": "{}"}}, "a"])", name),
                                       fmt::format(R"("content": [{{"{}": {{"url": "b"}}}}])", name),
                                       fmt::format(R"("content": "a", "{}": "b")", name)})
        EXPECT_TRUE(refuses(after_question(fmt::format(R"({{"role": "{}", {}}})", role, field)), name))
            << role << field;
    }
  }
  EXPECT_TRUE(
      refuses(after_question(R"({"role": "user", "content": [{"text": "a", "image": "b"}]})"), "image"));
  for (const char* form :
       {R"("text": "a")", R"("prompt": "a", "completion": "b")", R"("input_ids": [1, 2])"}) {
    for (const char* name : {"image", "Images", "audio", "audios", "videos", "pixel_values"}) {
      for (const char* value : {R"("b.png")", R"([{"bytes": null, "path": "b"}])", "[[0]]"})
        EXPECT_TRUE(refuses(fmt::format(R"({{{}, "{}": {}}})", form, name, value), name)) << form << value;
    }
  }
  EXPECT_TRUE(refuses(R"({"prompt": "a", "completion": "b", "image_url": "c"})", "image_url"));
}

TEST(Media, DoNotCountIfTheyAreEmptyOrIgnored) {
  ChatFolder folder(kReadsParts);
  for (const char* value :
       {"null", R"("")", "[]", R"("[]")", "[null]", R"({"bytes": null, "path": ""})", "false"}) {
    EXPECT_EQ(
        folder.marked_row(fmt::format(R"({{"images": {0}, "messages": [{{"role": "assistant", "audio": {0}, )"
                                      R"("content": [{{"type": "text", "text": "A", "image": {0}}}]}}]}})",
                                      value)),
        "<s>«A</s>»");
  }
  EXPECT_EQ(folder.marked_row(R"({"text": "a", "image_url": "b"})"), "«a</s>»");
  folder.rows.ignored = {"image"};
  EXPECT_EQ(folder.marked_row(R"({"text": "a", "image": "b"})"), "«a</s>»");
}

}  // namespace
}  // namespace strata
