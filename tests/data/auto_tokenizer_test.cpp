// What the files beside a tokenizer.json change, and the files that are saved for `transformers`.

#include <fmt/format.h>

#include "core/hash.h"
#include "core/json_fields.h"
#include "data/chat/chat_template.h"
#include "data/tokenizer/pattern.h"
#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

// A tiny tokenizer of that family, with `files`, a JSON object of JSON files, beside it.
struct TokenizerFolder : TemporaryFolder {
  TokenizerFolder(const std::string& family, const Json& files) {
    write("tokenizer.json", contents_of(tokenizer_fixture(family)));
    for (const auto& [name, contents] : *files.object()) write(name, contents.dump());
  }
  TokenizerFolder(const std::string& family, const char* config)
      : TokenizerFolder(family, Json::Object{{"tokenizer_config.json", Json::parse(config, "config")}}) {}

  std::unique_ptr<Tokenizer> load() const { return load_tokenizer(path()); }
};

Json saved_config(const Tokenizer& tokenizer) {
  return Json::parse(tokenizer.files().at("tokenizer_config.json"), "tokenizer_config.json");
}

TEST(AutoTokenizer, GivesTheSameIdsAndTokensBeforeAndAfterSaving) {
  const Json file = Json::read("tests/data/auto_tokenizer_cases.json");
  const std::string text(text_at(file, "text"));
  ASSERT_GT(file.find("cases")->array()->size(), 10);
  for (const Json& test : *file.find("cases")->array()) {
    SCOPED_TRACE(text_at(test, "name"));
    const auto source = TokenizerFolder(std::string(text_at(test, "family")), *test.find("files")).load();
    const TemporaryFolder saved, alone;
    source->save(saved.path());
    const auto loaded = load_tokenizer(saved.path());
    EXPECT_EQ(loaded->fingerprint(), source->fingerprint());
    for (Tokenizer* tokenizer : {source.get(), loaded.get()}) {
      const Ids ids = tokenizer->encode(text);
      EXPECT_EQ(Json(Json::Array(ids.begin(), ids.end())).dump(), test.find("ids")->dump());
      EXPECT_EQ(tokenizer->end_of_sequence(), *test.find("end")->integer());
      tokenizer->set_chat_template(std::string(text_at(file, "template")));
      EXPECT_EQ(ChatTemplate(*tokenizer).render({}, false), text_at(test, "rendered"));
    }
    // A server may read nothing but tokenizer.json.
    EXPECT_EQ(
        load_tokenizer(alone.write("tokenizer.json", source->files().at("tokenizer.json")))->encode(text),
        source->encode(text));
  }
}

// Checkpoints of the first release hold these digests.
TEST(AutoTokenizer, ChangesAFingerprintOnlyWithTheIds) {
  const std::string released = digest(fmt::format(
      "1 {} 400 false {}", digest(contents_of(tokenizer_fixture("qwen2"))), Pattern::unicode_version()));
  const auto with_decoder = [](const std::string& entry) {
    const std::string config =
        R"({"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>", "added_tokens_decoder": {)" + entry +
        "}}";
    return TokenizerFolder("qwen2", config.c_str()).load()->fingerprint();
  };
  EXPECT_EQ(with_decoder(R"("401": {"content": "<tool>", "special": true})"), released);
  EXPECT_NE(with_decoder(R"("401": {"content": "<tool>", "special": true, "lstrip": true})"), released);
  EXPECT_NE(with_decoder(R"("409": {"content": "<new>"})"), released);

  const auto llama =
      TokenizerFolder("llama2", R"({"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"})").load();
  for (const bool writes_default : {false, true}) {
    const std::string source =
        writes_default ? "{{ bos_token }}" : "{{ eos_token if bos_token != eos_token }}";
    llama->set_chat_template(source);
    const Json old = Json::Array{source, "", Json::Object{{"eos_token", "</s>"}}, Json::Object{}, 0};
    EXPECT_EQ(ChatTemplate::fingerprint(*llama, {}) != digest(old.dump()), writes_default);
  }
}

TEST(AutoTokenizer, IsLeftNothingToChangeInTheSavedFiles) {
  const Json config = saved_config(
      *TokenizerFolder("gpt2", R"({"tokenizer_class": "TokenizersBackend", "model_max_length": 77,
      "extra_special_tokens": ["<s>"], "add_prefix_space": true, "add_bos_token": true, "auto_map": {}})")
           .load());
  EXPECT_EQ(text_at(config, "tokenizer_class"), "PreTrainedTokenizerFast");
  const std::pair<const char*, const char*> members[] = {
      {"model_max_length", "77"},
      {"additional_special_tokens", R"(["<s>"])"},
      {"add_prefix_space", "false"},
      {"unk_token", "null"},
      {"model_input_names", R"(["input_ids","attention_mask"])"},
      {"extra_special_tokens", ""},
      {"add_bos_token", ""},
      {"auto_map", ""}};
  for (const auto& [key, value] : members)
    EXPECT_EQ(config.find(key) != nullptr ? config.find(key)->dump() : "", value) << key;
}

TEST(AutoTokenizer, IsKeptFromRebuildingAnotherTokenizerAsQwens) {
  const auto insists = [](std::unique_ptr<Tokenizer> tokenizer, const char* model_type) {
    tokenizer->set_model_type(model_type);
    const bool has_map = saved_config(*tokenizer).find("auto_map") != nullptr;
    EXPECT_EQ(tokenizer->files().contains("tokenization_plain.py"), has_map);
    return has_map;
  };
  for (const std::string family : {"qwen2", "qwen3_5", "llama2", "llama3", "gpt2", "smollm2"}) {
    for (const char* type : {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"})
      EXPECT_EQ(insists(TokenizerFolder(family, "{}").load(), type), family != "qwen3_5") << family;
    EXPECT_EQ(insists(TokenizerFolder(family, "{}").load(), "qwen2"), family != "qwen2") << family;
    for (const char* type : {"llama", "qwen2_moe"})
      EXPECT_FALSE(insists(TokenizerFolder(family, "{}").load(), type)) << family;
  }
  EXPECT_TRUE(insists(make_bytes_tokenizer(), "qwen2"));  // Qwen's would compose accents
}

TEST(AutoTokenizer, FindsEveryNamedTemplateInFlatFiles) {
  const TokenizerFolder source("qwen2", R"({"chat_template": "stale"})");
  source.write("chat_template.jinja", "\xef\xbb\xbfusual");
  source.write("additional_chat_templates/tool_use.jinja", "tools");
  source.write("additional_chat_templates/rag.jinja", "documents");
  const TemporaryFolder saved;
  source.load()->save(saved.path());
  for (const auto& entry : std::filesystem::directory_iterator(saved.path()))
    EXPECT_TRUE(entry.is_regular_file());
  EXPECT_FALSE(std::filesystem::exists(saved.path() / "chat_template.jinja"));  // it would hide the others
  EXPECT_EQ(
      Json::read(saved.path() / "tokenizer_config.json").find("chat_template")->dump(),
      R"([{"name":"default","template":"usual"},{"name":"rag","template":"documents"},{"name":"tool_use","template":"tools"}])");
  EXPECT_EQ(ChatTemplate::fingerprint(*load_tokenizer(saved.path()), {}),
            ChatTemplate::fingerprint(*source.load(), {}));

  for (const char* name :
       {"chat_template.json", "processor_config.json"}) {  // which `AutoTokenizer` does not read
    const TokenizerFolder processor("qwen2", Json::Object{{name, Json::Object{{"chat_template", "usual"}}}});
    EXPECT_EQ(processor.load()->files().at("chat_template.jinja"), "usual");
  }
}

TEST(AutoTokenizer, RefusesAWrongEntryByItsKey) {
  const char* cases[][2] = {
      {R"({"added_tokens_decoder": {"x": {"content": "a"}}})", "added_tokens_decoder.x"},
      {R"({"added_tokens_decoder": {"7": {"content": 1}}})", "added_tokens_decoder.7.content"},
      {R"({"pad_token": 7})", "pad_token"},
      {R"({"chat_template": [{"name": "default"}]})", "chat_template[0].template"}};
  for (const auto& test : cases)
    EXPECT_TRUE(
        refused([&] { TokenizerFolder("qwen2", test[0]).load(); }, {"tokenizer_config.json", test[1]}));
}

}  // namespace
}  // namespace strata
