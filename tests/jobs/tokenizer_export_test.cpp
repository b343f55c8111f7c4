// The tokenizer's files in what a run writes.

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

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
