#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

constexpr const char* kTwoRounds =
    R"({"messages": [{"role": "user", "content": "Q1"}, {"role": "assistant", "content": "[T1]A1"},)"
    R"( {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"}]})";

Texts trained_parts(const std::string& marked) {
  Texts parts;
  for (size_t at = 0; (at = marked.find("«", at)) != std::string::npos;) {
    at += std::string_view("«").size();
    parts.push_back(marked.substr(at, marked.find("»", at) - at));
  }
  return parts;
}

TEST(Chat, GivesTheIdsOfTransformersAndTrainsOnAnswersAlone) {
  const std::string call = R"({"name": "depth", "arguments": {"place": "Köln", "days": 2.0}}</s>)";
  struct Case {
    std::string name, family;
    Texts first, second;
  };
  const Case cases[] = {
      {"headers", "llama3", {"[Hm.]Yes, the cafe\u0301 is.</s>", "9 at night.</s>"}, {call, "Three.</s>"}},
      {"thinking",
       "qwen2",
       {"Yes, the caf\u00e9 is.</s>", "[]9 at night.</s>"},
       {R"(<tool_call>depth{"place": "Köln", "days": 2.0}</s>)", "[It said 3.]Three.</s>"}},
      {"brackets",
       "mistral",
       {" [Hm.]Yes, the cafe\u0301 is.</s>", " 9 at night.</s>"},
       {"[CALL]" + call, " Three.</s>"}},
  };
  const Json references = Json::read("tests/data/chat_references.json");
  for (const Case& test : cases) {
    ChatFolder folder(template_fixture(test.name), test.family);
    const Dataset dataset = folder.open("a.json", references.find("rows")->dump(2));
    for (int row = 0; row < 2; ++row) {
      const Ids ids = document_of(dataset, row).input_ids;
      EXPECT_EQ(Json(Json::Array(ids.begin(), ids.end())).dump(),
                references.find(test.name)->array()->at(row).dump());
      EXPECT_EQ(trained_parts(folder.marked(dataset)[row]), row == 0 ? test.first : test.second);
    }
    ASSERT_EQ(folder.reporter.notices.size(), 1);  // each template drops one of the two forms of thinking
    EXPECT_TRUE(mentions(folder.reporter.notices[0], {"in 1 of 2 rows", "thinking"}));
  }
}

TEST(Chat, FindsAnswersHoweverATemplateWritesThem) {
  const std::string cases[][2] = {
      {"{% for m in messages %}{{ m.role }}:\n\n{{ m.content }}\n\n{% endfor %}",
       "user:\n\nQ1\n\nassistant:\n\n«[T1]A1\n\n»user:\n\nQ2\n\nassistant:\n\n«A2\n\n»"},
      {"{% for i in range(messages | length) %}{% set m = messages[i] %}{% set other = messages[0] %}<s>{{ "
       "m.content }}</s>;{% endfor %}",
       "<s>Q1</s>;<s>«[T1]A1</s>»;<s>Q2</s>;<s>«A2</s>»;"},
      {"{% for m in messages %}{{ m.role[0] }}\n{{ m.content }}{% endfor %}{{ eos_token }}",
       "u\nQ1a\n«[T1]A1»u\nQ2a\n«A2</s>»"},
      {"{% set n = namespace(all=[]) %}{% for m in messages %}{% set n.all = n.all + [dict(m)] %}{% endfor %}"
       "{% for m in n.all %}<s>{{ m.content }}</s>{% endfor %}",
       "<s>Q1</s><s>«[T1]A1</s>»<s>Q2</s><s>«A2</s>»"},
      {"{% macro turn(m) %}<s>{{ m.content }}</s>{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor "
       "%}",
       "<s>Q1</s><s>«[T1]A1</s>»<s>Q2</s><s>«A2</s>»"},
      {"{% for text in messages | map(attribute='content') %}{% if loop.index is even %}{% generation %}{{ "
       "text }}</s>\n"
       "{% endgeneration %}{% else %}{{ text }}<s>{% endif %}{% endfor %}",
       "Q1<s>«[T1]A1</s>»\nQ2<s>«A2</s>»\n"},
      // The prompt ends within the [/], so the model has to write the rest of that.
      {"{% for m in messages %}<s>{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}[/]"
       "{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}{{ '<s>[' if add_generation_prompt }}",
       "<s>Q1<s>[«/][T1]A1</s>»<s>Q2<s>[«/]A2</s>»"},
  };
  for (const auto& test : cases) EXPECT_EQ(ChatFolder(test[0], "gpt2").marked_row(kTwoRounds), test[1]);
  ChatFolder folder("{{ messages | map(attribute='content') | join }}");
  EXPECT_TRUE(folder.refuses("a.jsonl", kTwoRounds, {"a.jsonl:1", "not clear where", "{% generation %}"}));
}

TEST(Chat, ChoosesTheTurnsToTrainOn) {
  ChatFolder folder;
  const std::string last = "<s>user\nQ1</s>\n<s>assistant\nA1</s>\n<s>user\nQ2</s>\n<s>assistant\n";
  folder.rows.turns = AssistantTurns::separate;
  EXPECT_EQ(folder.marked(folder.open("a.jsonl", kTwoRounds)),
            (Texts{"<s>user\nQ1</s>\n<s>assistant\n«[T1]A1</s>»\n", last + "«[]A2</s>»\n"}));
  folder.rows.turns = AssistantTurns::last;
  folder.chat->variables = {{"enable_thinking", false}};
  EXPECT_EQ(folder.marked_row(kTwoRounds), last + "[]«A2</s>»\n");
}

TEST(Chat, ReadsEveryFormAsTheSameConversation) {
  ChatFolder folder;
  folder.rows.columns = {{"instruction", "Frage"}, {"output", "response"}, {"content", "body"}};
  folder.rows.roles = {{"user", "customer"}};
  const std::string start = "<s>system\nS</s>\n<s>user\nQ\nI</s>\n<s>assistant\n";
  for (
      const char* row : {
          R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\nI"}, {"role": "assistant", "content": "A"}], "text": "no"})",
          R"({"Messages": [{"Role": "USER ", "Content": [{"type": "text", "text": "Q\n"}, "I"]}, {"role": "Assistant", "content": "A", "tool_calls": null}], "System": "S"})",
          R"({"conversations": [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}], "system": "S", "tools": ""})",
          R"({"conversation": "[{\"role\": \"customer\", \"body\": \"Q\\nI\"}, {\"role\": \"bot\", \"body\": \"A\"}]", "system": "S"})",
          R"({"instruction": "Q", "Input": "I", "output": "A", "system": "S", "history": []})",
          R"({"frage": "Q\nI", "input": "", "response": "A", "output": "no", "system": "S"})",
          R"({"prompt": "Q\nI", "completion": "A", "system": "S"})",
          R"({"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\nI"}], "completion": [{"role": "assistant", "content": "A"}]})",
          R"({"prompt": "[{\"role\": \"user\", \"content\": \"Q\\nI\"}]", "completion": "[{\"from\": \"gpt\", \"value\": \"A\"}]", "system": "S"})",
      }) {
    EXPECT_EQ(folder.marked_row(row), start + "«[]A</s>»\n") << row;
  }
}

TEST(Chat, HonoursWhatARowSaysOfItsTurns) {
  ChatFolder folder;
  const std::string answer = R"({"role": "assistant", "content": "A"})";
  const std::pair<std::string, Texts> cases[] = {
      {R"({"instruction": "Q", "output": "A", "history": [["P", "B"]]})", {"B</s>", "[]A</s>"}},
      {R"({"prompt": [{"role": "assistant", "content": "B"}, {"role": "user", "content": "Q"}], "completion": "A"})",
       {"[]A</s>"}},
      {R"({"messages": [{"role": "assistant", "content": "B", "weight": 0}, )" + answer + "]}", {"[]A</s>"}},
      {R"({"prompt": "Q", "completion": "[{\"role\": 1}]"})", {R"([{"role": 1}]</s>)"}},
      {R"({"prompt": "Q", "completion": "A", "chat_template_kwargs": {"enable_thinking": false}})",
       {"A</s>"}},
      {R"({"conversations": [{"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {}}"},)"
       R"( {"from": "observation", "value": "1"}], "tools": "[{\"name\": \"f\"}]"})",
       {"<tool_call>f{}</s>"}},
  };
  for (const auto& [row, trained] : cases) EXPECT_EQ(trained_parts(folder.marked_row(row)), trained) << row;
}

TEST(Chat, RefusesARowByItsLine) {
  const std::string cases[][2] = {
      {R"({"messages": []})", "no messages"},
      {R"({"messages": ["hi"]})", "messages[0]: a message must be an object"},
      {R"({"messages": [{"role": "asistant", "content": "a"}]})", "the role 'asistant' is not known"},
      {R"({"messages": [{"role": "user", "text": "a"}]})", "has no \"content\""},
      {R"({"messages": [{"role": "user", "content": 5}]})", "must be a string"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "is not text"},
      {R"({"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]})", "0 or 1"},
      {R"({"messages": [{"role": "system", "content": "a"}], "system": "b"})", "another system message"},
      {R"({"messages": [{"role": "gpt", "tool_calls": [{}, {}]}]})",
       "tokenizer_config.json:21: the template objects: One call"},
      {R"({"instruction": "a", "output": null})", "'output' (null)"},
      {R"({"instruction": "a", "output": "b", "context": "c"})", "data.columns: {input: 'context'}"},
      {R"({"instruction": "a", "output": "b", "images": ["c.png"]})", "text alone"},
      {R"({"prompt": "a", "chosen": "b", "rejected": "c"})", "preference"},
      {R"({"conversations": [{"from": "human", "value": "a"}], "chosen": {}, "rejected": {}})", "preference"},
      {R"({"prompt": "[{'role': 'user', 'content': 'a'}]", "completion": "b"})", "json.dumps"},
      {R"({"prompt": "a", "completion": NaN})", "'completion' (null)"},
      {R"({"prompt": "a", "completion": "b", "label": false})", "an answer to avoid"},
  };
  ChatFolder folder(template_fixture("headers"));
  for (const auto& test : cases)
    EXPECT_TRUE(folder.refuses("a.jsonl", kTwoRounds + ("\n" + test[0]), {"a.jsonl:2: ", test[1]}));
  EXPECT_TRUE(folder.refuses("a.jsonl", R"({"messages": [{"role": "user", "content": "Q"}]})",
                             {"nothing to train on"}));
}

TEST(Chat, RemarksOnWhatIsProbablyAMistake) {
  const std::string fine = R"({"messages": [{"role": "gpt", "content": " A\n", "tool_calls": []}]})"
                           "\n";
  const auto answer = [](const std::string& fields) {
    return R"({"messages": [{"role": "gpt", )" + fields + "}]}";
  };
  const std::string cases[][2] = {
      {answer(R"("tool_calls": [{"name": "depth", "arguments": {}}])"), "a tool call"},
      {answer(R"("content": "A", "thinking": "Hm")"), "part of the last answer"},
      {answer(R"("content": "Look", "tool_calls": [{"name": "f", "arguments": {"f": 1}}])"),
       "part of the last answer"},
      {R"({"prompt": "Q", "completion": " "})", "is empty"},
      {R"({"instruction": "", "output": "A"})", "is empty"},
      {answer(R"("content": "A", "is_open": true)"), "not learn to stop"},
  };
  ChatFolder folder(
      "{% for m in messages if m.role != 'system' %}<s>{{ m.tool_calls[0].arguments | tojson if 'tool_calls' "
      "in m "
      "else m.content | trim }}{{ '</s>' if not m.is_open }}{% endfor %}",
      "llama3");
  for (const auto& test : cases) {
    folder.reporter.notices.clear();
    folder.open("a.jsonl", fine + test[0] + "\n" + test[0]);
    ASSERT_EQ(folder.reporter.notices.size(), 1) << test[0];
    EXPECT_TRUE(mentions(folder.reporter.notices[0], {"in 2 of 3 rows", test[1], "document 2 "}));
  }
  folder.write("b.jsonl", repeat(fine, 5000) + cases[0][0]);
  for (const char* source : {"the file, in two chunks", "the cache"}) {
    folder.reporter.notices.clear();
    folder.open("b.jsonl");
    EXPECT_TRUE(mentions(folder.reporter.notices.at(0), {"in 1 of 5001 rows", "document 5001 "})) << source;
  }
}

TEST(Chat, JoinsPromptAndCompletionWhereThereIsNoTemplate) {
  ChatFolder folder(template_fixture("thinking"), "llama3");
  folder.chat.reset();
  EXPECT_EQ(folder.marked_row(R"({"prompt": "Two and two:", "completion": " four"})"),
            "<s>Two and two:« four</s>»");
  EXPECT_EQ(folder.marked_row(R"({"prompt": "<s>a", "completion": " b"})"), "<s>a« b</s>»");
  EXPECT_EQ(folder.marked_row(R"({"instruction": "a", "output": "b", "text": "a b"})"), "«<s>a b</s>»");
  EXPECT_TRUE(folder.refuses("a.jsonl", kTwoRounds, {"a.jsonl:1", "data.chat_template"}));
}

TEST(Chat, LetsOnlyConversationsDependOnTheTemplateAndTheDate) {
  ChatFolder folder(template_fixture("headers"));
  const Dataset chat = folder.open("a.jsonl", kTwoRounds),
                text = folder.open("b.jsonl", R"({"text": "a b"})");
  folder.chat->date = std::chrono::year(2031) / 2 / 4;
  EXPECT_NE(folder.open("a.jsonl").fingerprint(), chat.fingerprint());
  EXPECT_TRUE(mentions(folder.marked(folder.open("a.jsonl"))[0], {"04 Feb 2031"}));
  folder.tokenizer->set_chat_template("{% include 'other' %}");
  EXPECT_EQ(folder.open("b.jsonl").fingerprint(), text.fingerprint());
  EXPECT_EQ(folder.open("c.jsonl", R"({"text": "c d"})").document_count(), 1);
  EXPECT_TRUE(refused([&] { folder.open("a.jsonl"); }, {"chat_template.jinja:1", "'include'"}));
}

TEST(Chat, TakesTheTemplateThatTransformersWould) {
  ChatFolder folder;
  const auto prompt = [&](const Json& tools) {
    return ChatTemplate(*load_tokenizer(folder.model.path())).render({.tools = tools}, true);
  };
  folder.model.write(
      "tokenizer_config.json",
      R"({"chat_template": [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D{{ bos_token }}"}]})");
  folder.model.write("special_tokens_map.json", R"({"bos_token": "<s>"})");
  EXPECT_EQ(prompt({}) + prompt(Json::Array()), "D<s>T");
  folder.model.write("chat_template.jinja", "F\n");
  EXPECT_EQ(prompt({}) + prompt(Json::Array()), "FF");
}

}  // namespace
}  // namespace strata
