// No part of a row is dropped in silence, or trained against its marks.

#include "data/readers/conversations.h"
#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

using namespace std::string_literals;

// `arguments` is the Jinja that writes those of the call `f`.
std::string template_with_calls(const std::string& arguments, const std::string& thinking = "") {
  return "{% for m in messages %}<s>" + thinking +
         "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}CALL {{ f.name }}(" + arguments +
         "){% endfor %}</s>{% endfor %}";
}

struct RowFolder : ChatFolder {
  explicit RowFolder(const std::string& source = template_with_calls("{{ f.arguments | tojson }}"))
      : ChatFolder(source, "gpt2") {}

  Texts read(const std::string& name, const std::string& contents) { return marked(open(name, contents)); }
};

std::string question_then(const std::string& messages) {
  return R"({"messages": [{"role": "user", "content": "Q"}, )" + messages + "]}";
}

std::string call_with(const std::string& arguments) {
  return question_then(
      R"({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": )" +
      arguments + "}}]}");
}

TEST(Marks, KeepAnAnswerFromBeingTrained) {
  RowFolder folder;
  for (const std::string fields :
       {R"("content": "B", "masked": true)", R"("content": "B", "Train": false)",
        R"("content": "B", "loss_mask": 0)", R"("content": "B", "loss_scale": 0.0)",
        R"("content": "B", "trainable": "False")", R"("content": "B", "label": false)",
        R"("content": "B", "ignore_in_loss": true)", R"("content": "B", "metadata": {"weight": 0})",
        R"("content": [{"type": "text", "text": "B", "train": false}])"}) {
    EXPECT_EQ(folder.marked_row(question_then(R"({"role": "gpt", )" + fields +
                                              R"(}, {"role": "gpt", "content": "A", "masked": false})")),
              "<s>Q</s><s>B</s><s>«A</s>»")
        << fields;
  }
}

TEST(Marks, LeaveOutARow) {
  RowFolder folder;
  EXPECT_EQ(folder.read("a.jsonl", R"({"text": "a", "weight": 0}
{"prompt": "Q", "completion": "B", "train": false}
{"input_ids": [1, 2], "skip": true}
{"text": "b", "loss": 2.5, "training": "none", "weight": 1})"),
            Texts{"«b</s>»"});
  EXPECT_EQ(folder.read("a.csv", "text,train\na,FALSE\nb,TRUE\n"), Texts{"«b</s>»"});
  EXPECT_TRUE(mentions(folder.reporter.notices.back(), {"a.csv", "1", "'train'"}));
}

TEST(Marks, ThatCannotBeFollowedAreRefused) {
  const std::string cases[][2] = {
      {question_then(
           R"({"role": "gpt", "content": [{"text": "B", "train": false}, {"text": "A", "train": true}]})"),
       "messages[1]"},
      {question_then(R"({"role": "gpt", "content": "A", "tool_calls": [{"name": "f", "weight": 0}]})"),
       "messages[1]"},
      {question_then(
           R"({"role": "gpt", "content": "BA", "train_detail": [{"begin_offset": 0, "train": false}]})"),
       "train_detail"},
      {question_then(R"({"role": "gpt", "content": "A", "mask": true})"), "mask"},
      {R"({"prompt": "Q", "completion": "A", "weight": 0.5})", "weight"},
      {question_then(R"({"role": "gpt", "content": "A", "counts_for_loss": false})"), "counts_for_loss"},
      {R"({"text": "ab", "good_for_training": false})", "good_for_training"},
      {R"({"prompt": "Q", "completion": "A", "kto_tag": 0})", "kto_tag"},
      {R"({"input_ids": [1, 2], "assistant_tokens_mask": [0, 1]})", "assistant_tokens_mask"},
      {R"({"input_ids": [1, 2], "prompt_length": 1})", "prompt_length"},
      {R"({"text": "ab", "loss_mask": [0, 1]})", "loss_mask"}};
  for (const auto& test : cases) EXPECT_TRUE(RowFolder().refuses("a.jsonl", test[0], {"a.jsonl:1", test[1]}));
}

TEST(Fields, WithContentAreUsedOrRefusedUntilTheyAreIgnored) {
  EXPECT_EQ(RowFolder().marked_row(R"({"prompt": "Q", "input": "I", "completion": "A"})"),
            "<s>Q\nI</s><s>«A</s>»");
  for (const std::string prompt : {"Is 14 even?", "Is 4 times it 8?"}) {
    EXPECT_EQ(RowFolder().marked_row(R"({"prompt": ")" + prompt + R"(", "input": "4", "completion": "A"})"),
              "<s>" + prompt + "\n4</s><s>«A</s>»");
  }
  const std::string cases[][3] = {
      {"a.jsonl", R"({"prompt": "To German", "completion": "A", "context": "man"})", "context"},
      {"a.jsonl", question_then(R"({"role": "gpt", "content": "A", "thought": "T"})"), "thought"},
      {"a.csv", "Speaker,Text\nAgent,A\n", "Speaker"},
      {"a.csv", "text,output\nA green boat,green\n", "output"},
      {"a.jsonl", R"({"text": "A", "Question": "Q"})", "Question"},
      {"a.jsonl", R"({"prompt": "Q", "completion": "A", "history": [["P", "B"]]})", "history"},
      {"a.jsonl", R"({"prompt": "Q", "completion": "A", "reasoning": "R"})", "reasoning"},
      {"a.jsonl", R"({"instruction": "Q", "text": "P", "output": "A"})", "text"},
      {"a.jsonl",
       R"({"messages": [{"role": "gpt", "content": "B"}, {"role": "user", "content": "Q"}], "response": "A"})",
       "response"},
      {"a.jsonl", R"({"messages": [{"role": "gpt", "content": "A"}], "context": "C"})", "context"}};
  for (const auto& test : cases) {
    RowFolder folder;
    EXPECT_TRUE(folder.refuses(test[0], test[1], {test[0], "'" + test[2] + "'", "data.columns"}));
    folder.rows.ignored = {test[2]};
    EXPECT_EQ(folder.open(test[0]).document_count(), 1);
    folder.rows.ignored.clear();
    EXPECT_TRUE(refused([&] { folder.open(test[0]); }, {test[2]})) << "served from the cache";
  }
}

TEST(Fields, ThatRepeatOrDescribeTheRowArePassedOver) {
  RowFolder folder;
  for (
      const char* row :
      {R"({"instruction": "Q", "input": "", "output": "A", "text": "Task: Q Response: A", "context": ""})",
       R"({"prompt": "Q", "input": "Q", "completion": "A", "score": NaN, "low": [-Infinity], "title": "T"})",
       R"({"prompt": "q", "messages": [{"role": "user", "content": "Q"}, {"role": "gpt", "content": "A"}], "answer": "7"})"})
    EXPECT_EQ(folder.marked_row(row), "<s>Q</s><s>«A</s>»") << row;
  EXPECT_EQ(folder.marked_row(R"({"text": "\\\": NaN", "target": 1, "score": NaN})"), "«\\\": NaN</s>»");
}

TEST(Calls, HaveTheArgumentsThatTheTemplateReads) {
  const std::string cases[][2] = {
      {"{{ f.arguments | tojson }}", R"({"a": [1, "é"]})"},
      {"{% for k, v in f.arguments | items %}{{ k }}={{ v[1] }}{% endfor %}", "a=é"},
      {"{{ '' + f.arguments }}", R"({"a": [1, "é"]})"},
      {"{{ f.arguments }}", R"({"a": [1, "é"]})"}};
  for (const auto& test : cases) {
    RowFolder folder(template_with_calls(test[0]));
    for (const char* arguments : {R"({"a": [1, "é"]})", R"("{\"a\": [1, \"é\"]}")"})
      EXPECT_EQ(folder.marked_row(call_with(arguments)), "<s>Q</s><s>«CALL f(" + test[1] + ")</s>»")
          << test[0];
  }
  EXPECT_TRUE(RowFolder().refuses("a.jsonl", call_with(R"("{\"a\": ")"), {"a.jsonl:1", "arguments"}));
}

TEST(Calls, AreWrittenInTheTemplatesSyntaxWhateverTheirRole) {
  const std::string call = R"({\"name\": \"f\", \"arguments\": {}})";
  const auto turn = [](const std::string& role, const std::string& content) {
    return fmt::format(R"({{"role": "{}", "content": "{}"}})", role, content);
  };
  const std::string cases[][2] = {
      {turn("tool_call", call) + "," + turn("tool_response", "3"), "«CALL f({})</s>»<s>3</s>"},
      {turn("assistant", "Both.") + "," + turn("tool_call", call) + "," + turn("tool_call", call),
       "«Both.CALL f({})CALL f({})</s>»"},
      {turn("function_call", R"(<think>\nHm {x}\n</think>\n\n)" + call),
       "«<think>\nHm {x}\n</think>CALL f({})</s>»"},
      {turn("function_call", "Look. <tool_call>" + call + "</tool_call>"), "«Look.CALL f({})</s>»"},
      {turn("function_call", "Look. [" + call + "]"), "«Look.CALL f({})</s>»"},
      {R"({"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}})", "«CALL f({})</s>»"}};
  RowFolder folder;
  for (const auto& test : cases)
    EXPECT_EQ(folder.marked_row(question_then(test[0])), "<s>Q</s><s>" + test[1]);
  folder.rows.roles = {{"assistant", "tool_call"}, {"tool_call", "api"}};
  for (const char* role : {"tool_call", "api"})
    EXPECT_EQ(folder.marked_row(question_then(turn(role, call))), "<s>Q</s><s>«CALL f({})</s>»");
  EXPECT_EQ(RowFolder(template_with_calls("{{ f.arguments | tojson }}", "{{ m.reasoning_content }}"))
                .marked_row(question_then(cases[2][0])),
            "<s>Q</s><s>«Hm {x}CALL f({})</s>»");
}

TEST(Calls, HaveTheEmptyContentAndTheIdsThatTheTemplateWants) {
  RowFolder folder(
      "{% for m in messages %}<s>{% if m.content is none %}{% set c = m.tool_calls[0] %}"
      "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.arguments | tojson }}"
      "{% elif m.role == 'tool' %}{{ m.tool_call_id == messages[1].tool_calls[0].id }}{{ m.content }}"
      "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}");
  EXPECT_EQ(folder.marked_row(call_with("{}")), "<s>Q</s><s>«{}</s>»");
  EXPECT_EQ(
      folder.marked_row(question_then(R"({"role": "tool_call", "content": {"name": "f", "arguments": {}}},)"
                                      R"({"role": "tool", "content": "3"})")),
      "<s>Q</s><s>«{}</s>»<s>True3</s>");
}

TEST(Calls, ToolsAndMessagesThatATemplateDropsAreRefused) {
  RowFolder folder("{% for m in messages if m.role != 'system' %}<s>{{ m.content }}</s>{% endfor %}");
  const std::string cases[][2] = {
      {call_with("{}"), "message 2"},
      {R"({"prompt": "Q", "completion": "A", "system": "Rules"})", "'system'"},
      {question_then(R"({"role": "gpt", "content": "I call f.", "tool_calls": [{"name": "f"}]})"),
       "message 2"},
      {R"({"prompt": "What depth?", "completion": "A", "tools": [{"name": "depth"}]})", "tools"},
      {R"({"prompt": "Q", "completion": "A", "tools": [{"name": "depth"}]})", "tools"}};
  for (const auto& test : cases)
    EXPECT_TRUE(folder.refuses("a.jsonl", test[0], {"a.jsonl:1", test[1], "data.chat_template"}));
}

TEST(EndTokens, AreNotDoubled) {
  RowFolder folder;
  EXPECT_EQ(folder.marked_row(R"({"text": "a</s>"})"), "«a</s>»");
  EXPECT_EQ(folder.read("a.txt", "a</s>\nb</s>\n"), Texts{"«a</s>\nb</s>»"});
  EXPECT_EQ(folder.marked_row(R"({"prompt": "Q", "completion": "A</s>\n"})"), "<s>Q</s><s>«A</s>»");
  folder.chat.reset();
  EXPECT_EQ(folder.marked_row(R"({"prompt": "Q", "completion": " a</s>"})"), "Q« a</s>»");
  EXPECT_EQ(ChatFolder("", "llama3").marked_row(R"({"text": "<s>a"})"), "«<s>a</s>»");
  EXPECT_EQ(RowFolder("{% for m in messages %}<s>{{ m.content }}.{% endfor %}")
                .marked_row(R"({"prompt": "Q", "completion": "A</s>"})"),
            "<s>Q.<s>«A</s>.»");
}

TEST(Tables, AreFoundUnderATitleAndInATextFile) {
  RowFolder folder;
  folder.rows.columns = {{"prompt", "Frage"}, {"completion", "Antwort"}};
  const std::string excel = to_utf16(u"Frage\tAntwort\r\nQ\tA\r\n");
  const std::string cases[][2] = {{"a.txt", excel},
                                  {"a.txt", "Ferries\n\nFrage;Antwort\nQ;A"},
                                  {"a.txt", R"({"Frage": "Q", "Antwort": "A"})"},
                                  {"a.csv", "\"Best\" answers, by Frage\n,\nFrage,Antwort\nQ,A"}};
  for (const auto& test : cases)
    EXPECT_EQ(folder.read(test[0], test[1]), Texts{"<s>Q</s><s>«A</s>»"}) << test[1];
  EXPECT_TRUE(folder.refuses("a.txt", "Fraeg\tAntwrot\nQ\tA\n", {"a.txt:1", "data.columns"}));
  folder.rows.columns.clear();
  EXPECT_TRUE(folder.refuses("a.txt", R"({"Frage": "Q", "Antwort": "A"})", {"a.txt:1", "'Frage'"}));
  EXPECT_TRUE(folder.refuses("a.csv", "Title\n\nid,text\n1", {"a.csv:4"}));
  for (const std::string prose :
       {"Pictures, text, sound\nOne, two, three\n", "text\nmore\n", "{\n \"port\": 80\n}"})
    EXPECT_EQ(folder.read("a.txt", prose), Texts{"«" + prose + "</s>»"});
}

TEST(Tables, WhoseQuotesMayJoinTwoRowsAreRefused) {
  RowFolder folder;
  EXPECT_TRUE(folder.refuses("a.tsv", "id\ttext\n1\ta\n2\t\"Hoy\n3\t5\"\n", {"a.tsv:3", "line 4"}));
  EXPECT_EQ(folder.read("a.tsv", "id\ttext\n2\t\"Hoy\n5\"\n"), Texts{"«Hoy\n5</s>»"});
  EXPECT_EQ(folder.read("a.csv", "id,text\n2,\"Hoy\n3,5\"\n"), Texts{"«Hoy\n3,5</s>»"});
}

TEST(Encodings, AreThoseThatTheJobNames) {
  const std::string cases[][3] = {{"windows-1252", "text\ncaf\xe9 \x80", "café €"},
                                  {"Shift-JIS", "text\n\x95\x5c\x83\x7c", "表ポ"},
                                  {"UTF-16LE", "t\0e\0x\0t\0\n\0a\0"s, "a"},
                                  {"CP1258", "text\nab", "ab"},  // whose last letter iconv holds back
                                  {"UTF-8", "text\na\0b"s, "a\0b"s}};
  for (const auto& test : cases) {
    RowFolder folder;
    if (test[0] != "CP1258") {
      EXPECT_TRUE(folder.refuses("a.csv", test[1], {"a.csv", "data.encoding"}));
    }
    folder.rows.encoding = test[0];
    EXPECT_EQ(folder.read("a.csv", test[1]), Texts{"«" + test[2] + "</s>»"});
    EXPECT_EQ(folder.read("b.txt", "\xef\xbb\xbfé"), Texts{"«é</s>»"});
  }
  DataFolder folder;
  folder.rows.encoding = "CP932";
  EXPECT_EQ(folder.open("a.txt", "a" + repeat("\x95\x5c", 140'000)).token_count(), 1 + 3 * 140'000 + 1);
  EXPECT_TRUE(folder.refuses("b.txt", "a\nb\n\x95", {"b.txt:3", "data.encoding"}));
  folder.rows.encoding = "latin1";
  EXPECT_TRUE(folder.refuses("c.txt", "café", {"c.txt", "UTF-8", "latin1"}));
  EXPECT_EQ(folder.open("a.txt").token_count(), 1 + 3 * 140'000 + 1);
  EXPECT_EQ(document_of(folder.open("a.txt"), 0).input_ids[1], 0xc2) << "served from the cache";
}

TEST(SeparateTurns, AreHandedOverAsTheyAreMade) {
  DataFolder folder;
  folder.tokenizer->set_chat_template(
      "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}");
  folder.rows.turns = AssistantTurns::separate;
  const std::string answer = R"({"role": "gpt", "content": "A"})";
  const auto path =
      folder.write("a.jsonl", R"({"messages": [{"role": "user", "content": ")" + repeat("q", 100'000) +
                                  "\"}" + repeat("," + answer, 16) + "]}");
  const LazyChatTemplate chat(*folder.tokenizer, {});
  TokenBatch batch;
  size_t most_ids = 0;
  batch.hand_over = [&](TokenBatch& part) {
    most_ids = std::max(most_ids, part.ids.size());
    part.ids.clear();
  };
  open_jsonl(path, {folder.tokenizer.get(), 257, &folder.rows, &chat})->next().value().encode(batch);
  EXPECT_LT(std::max(most_ids, batch.ids.size()), 700'000);
  const Dataset dataset = folder.open("a.jsonl");
  ASSERT_EQ(dataset.document_count(), 16);
  EXPECT_EQ(dataset.store().counts().targets, 16 * 2);
  EXPECT_EQ(document_of(dataset, 15).input_ids.size(), 100'006 + 16 * 12);
}

TEST(Calls, KeepArgumentsOfAnotherName) {
  RowFolder folder;
  const auto row = [](const std::string& name) {
    return question_then(R"({"role": "gpt", "content": "", "tool_calls": [{"name": "f", ")" + name +
                         R"(": {"a": 1}}]})");
  };
  for (const char* name : {"args", "parameters", "input"})
    EXPECT_EQ(folder.marked_row(row(name)), R"(<s>Q</s><s>«CALL f({"a": 1})</s>»)");
  EXPECT_TRUE(folder.refuses("a.jsonl", row("values"), {"a.jsonl:1", "'values'"}));
}

TEST(Tables, MayMixForms) {
  EXPECT_EQ(RowFolder().read("a.csv", "text,prompt,completion\nab,,\n,Q,A\n"),
            (Texts{"«ab</s>»", "<s>Q</s><s>«A</s>»"}));
}

TEST(Tables, InATextFileAreNotTrainedAsProse) {
  EXPECT_TRUE(RowFolder().refuses("a.txt", "Question\tAnswer\nQ\tA\n", {"a.txt", "data.columns"}));
  const std::string unicode_text = to_utf16(u"Customer\tAgent\r\nQ\tA\r\n");
  EXPECT_TRUE(RowFolder().refuses("a.txt", unicode_text, {"a.txt", "prompt"}));
}

}  // namespace
}  // namespace strata
