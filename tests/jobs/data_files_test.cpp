// The keys and variables that say which files are a job's data, how they are read, and which tokenizer
// and templates the run then exports.

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

TEST_F(Command, HoldsOutPartOfTheDataFolderAndResumesWithinIt) {
  folder.write("d/train.txt", "some words to train on");
  folder.write("d/other.txt", "some words to hold out, which are more");
  const Words job = {"train",
                     "job.yaml",
                     "data.train=d",
                     "data.eval=d/other.txt",
                     "output=d/run",
                     "train.global_batch=1",
                     "train.stop_after=2"};
  EXPECT_EQ(run(job).status, 75);
  succeed(job);
  EXPECT_EQ(column("d/run/metrics.jsonl", "tokens"), std::vector<double>(4, 23));
}

TEST_F(Command, EvaluatesOnTheHeldOutSplitOfAFolder) {
  folder.write("d/train.txt", "some words to train on");
  folder.write("d/test.txt", "other words");
  succeed({"train", "job.yaml", "data.train=d", "data.eval=d", "output=both"});
  succeed({"train", "job.yaml", "data.train=d/train.txt", "data.eval=d/test.txt"});
  EXPECT_EQ(column("both/eval.jsonl", "loss"), column("run/eval.jsonl", "loss"));
}

TEST_F(Command, TakesAnEncodingAndFieldsToIgnore) {
  folder.write("a.csv", "text,output\ncaf\xe9,x\n");
  Words show = {"data", "show", "job.yaml", "data.train=a.csv"};
  EXPECT_TRUE(refuses(show, {"a.csv:2", "data.encoding"}));
  for (const char* name : {"data.encoding=ebcdik", "data.encoding=latin1//IGNORE"})
    EXPECT_TRUE(refuses({"train", "job.yaml", name}, {"data.encoding"}));
  show.emplace_back("data.encoding=windows-1252");
  EXPECT_TRUE(refuses(show, {"a.csv:2", "'output'", "data.columns"}));
  show.emplace_back("data.columns={ignore: [output]}");
  EXPECT_TRUE(mentions(succeed(show), {"afé"}));
}

TEST_F(Command, KeepsTheCacheWithinTheLimitOfTheEnvironment) {
  const auto show = [&](const std::string& text, const std::string& limit) {
    folder.write("a.txt", text);
    return run({"data", "show", "job.yaml", "data.train=a.txt", "data.eval=a.txt"},
               {"STRATA_CACHE=cache", "STRATA_CACHE_LIMIT=" + limit});
  };
  for (const char* text : {"one", "two"}) EXPECT_EQ(show(text, "100").status, 0);
  EXPECT_EQ(names_in(at("cache")).size(), 1);
  EXPECT_TRUE(exits(show("three", "lots"), 2, {"STRATA_CACHE_LIMIT"}));
}

TEST_F(Command, TakesAnEncodingForEachSource) {
  folder.write("a.txt", "caf\xe9");
  folder.write("b.txt", "café");
  EXPECT_TRUE(
      refuses({"train", "job.yaml", "data.train=[a.txt, b.txt]", "data.eval=null", "data.encoding=latin1"},
              {"b.txt", "encoding"}));
  succeed({"train", "job.yaml", "data.train=[{path: a.txt, encoding: latin1}, b.txt]"});
}

TEST_F(Command, ExportsTheTemplateThatItsDataWasPreparedWith) {
  const std::string turns = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}";
  folder.write("turns.jinja", turns);
  folder.write("other.jinja", ">" + turns);
  folder.write("chat.jsonl", R"({"prompt": "a", "completion": "b"})");
  succeed({"data", "prepare", "job.yaml", "data.train=chat.jsonl", "data.chat_template=turns.jinja", "--out",
           "chat.h5"});
  EXPECT_TRUE(refuses({"train", "job.yaml", "data.train=chat.h5", "data.chat_template=other.jinja"},
                      {"chat.h5", "data.chat_template"}));
  succeed({"train", "job.yaml", "data.train=chat.h5"});
  EXPECT_EQ(contents("run/model/chat_template.jinja"), turns);
}

TEST_F(Command, ExportsEveryNamedTemplateAndTheTokenizerOfTraining) {
  folder.write("words/tokenizer.json", contents_of("tests/data/tokenizers/llama2.json"));
  folder.write("words/tokenizer_config.json", R"({"eos_token": "</s>"})");
  folder.write("words/chat_template.jinja", "usual");
  folder.write("words/additional_chat_templates/tool_use.jinja", "tools");
  folder.write("job.yaml", R"(output: run
device: cpu
threads: 1
model:
  config: {model_type: qwen2, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 1,
           num_key_value_heads: 1}
  tokenizer: words
data: {train: rows.jsonl, sequence_length: 16}
train: {steps: 1, global_batch: 4}
)");
  succeed({"train", "job.yaml"});
  succeed({"ckpt", "export", "run", "--to", "hf", "--out", "again"});
  for (const fs::path model : {"run/model", "again"}) {
    const Json config = Json::read(folder.path() / model / "tokenizer_config.json");
    ASSERT_NE(config.find("chat_template"), nullptr);
    EXPECT_EQ(config.find("chat_template")->dump(),
              R"([{"name":"default","template":"usual"},{"name":"tool_use","template":"tools"}])");
    // Without this, version 5 of `transformers` builds Qwen's tokenizer around the vocabulary.
    EXPECT_NE(config.find("auto_map"), nullptr);
    EXPECT_TRUE(fs::exists(folder.path() / model / "tokenization_plain.py"));
  }
}

}  // namespace
}  // namespace strata
