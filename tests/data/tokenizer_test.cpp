#include "data/tokenizer.h"

#include <numeric>

#include "core/json.h"
#include "core/random.h"
#include "data/tokenizer/unicode.h"
#include "tests/data/fixtures.h"
#include "tests/data/property.h"

namespace strata {
namespace {

std::vector<std::string> sample_texts() {
  const Json list = Json::read(tokenizer_fixture("texts"));
  std::vector<std::string> texts;
  for (const Json& text : *list.array()) texts.push_back(*text.string());
  return texts;
}

// At least `bytes` of the sample texts' pieces, in an order that `seed` chooses.
std::string mixed_text(const std::vector<std::string>& texts, uint64_t seed, size_t bytes) {
  std::string result;
  for (uint64_t draw = 0; result.size() < bytes; draw += 3) {
    const std::string_view text = texts[random_bits(seed, draw) % texts.size()];
    result += whole_characters(
        text.substr(random_bits(seed, draw + 1) % (text.size() + 1), random_bits(seed, draw + 2) % 24));
  }
  return result;
}

class EveryTokenizer : public testing::TestWithParam<std::string> {
 protected:
  std::unique_ptr<Tokenizer> tokenizer_ = load_tokenizer(tokenizer_fixture(GetParam()));
};

INSTANTIATE_TEST_SUITE_P(, EveryTokenizer,
                         testing::Values("gpt2", "llama2", "mistral", "llama3", "qwen2", "smollm2", "qwen3_5",
                                         "olmo2", "gemma", "deepseek_v3", "gpt_oss", "delimiters",
                                         "prefix_space", "fused_unknown", "unknown"),
                         [](const auto& test) { return test.param; });

// Each file also has a leftover truncation setting, and the tokenizer_class of another family beside it.
TEST_P(EveryTokenizer, GivesTheIdsOfTheTokenizersLibrary) {
  const std::vector<std::string> texts = sample_texts();
  const Json expected = Json::read(tokenizer_fixture(GetParam() + ".ids"));
  ASSERT_EQ(expected.array()->size(), texts.size());
  for (const char* pass : {"first", "cached"}) {
    for (size_t i = 0; i < texts.size(); ++i) {
      Ids ids;
      for (const Json& id : *(*expected.array())[i].array())
        ids.push_back(static_cast<int32_t>(*id.integer()));
      EXPECT_EQ(tokenizer_->encode(texts[i]), ids) << pass << " pass: " << texts[i];
    }
  }
}

TEST_P(EveryTokenizer, GivesTheSameIdsForADocumentInParts) {
  const std::vector<std::string> texts = sample_texts();
  EXPECT_TRUE(always(300, [&](uint64_t seed, uint8_t first, uint8_t last) {
    const std::string text = mixed_text(texts, seed, 1500);
    const size_t cut = first + tokenizer_->find_cut(std::string_view(text).substr(first, 1000 + last));
    RC_ASSERT(cut > first);
    Ids ids;
    tokenizer_->encode_part(text.substr(0, cut), {.end = false}, ids);
    tokenizer_->encode_part(text.substr(cut), {.start = false}, ids);
    RC_ASSERT(ids == tokenizer_->encode(text));
  }));
}

TEST_P(EveryTokenizer, GivesTheSameIdsForAFileOfManyChunks) {
  std::string text = "Start" + mixed_text(sample_texts(), 7, 600'000);
  std::erase(text, '\r');
  std::erase(text, '\0');
  Ids expected = tokenizer_->encode(text);
  if (expected.back() != tokenizer_->end_of_sequence()) expected.push_back(*tokenizer_->end_of_sequence());
  DataFolder folder;
  folder.tokenizer = std::move(tokenizer_);
  const Dataset dataset = folder.open("long.txt", text);
  ASSERT_EQ(dataset.document_count(), 1);
  EXPECT_TRUE(document_of(dataset, 0).input_ids == expected);
}

TEST(Tokenizer, DecodesAnyTextThatItEncoded) {
  for (const auto& [name, prefix] : {std::pair{"gpt2", ""}, {"llama3", "<s>"}, {"llama2", "<s> "}}) {
    const auto tokenizer = load_tokenizer(tokenizer_fixture(name));
    const std::string start = prefix;
    EXPECT_TRUE(always(100, [&](const std::vector<uint32_t>& draws) {
      std::string text = "x";
      for (const uint32_t draw : draws) {
        const char32_t code = draw / 2 % (draw % 2 == 0 ? 0x80 : 0x110000);
        if ((code < 0xd800 || code > 0xdfff) && code != U'▁') append_utf8(code, text);
      }
      RC_ASSERT(tokenizer->decode(tokenizer->encode(text)) == start + text);
    })) << name;
  }
}

TEST(Tokenizer, DecodesNothingForAnIdWithoutAToken) {
  EXPECT_EQ(load_tokenizer(tokenizer_fixture("gpt2"))->decode(Ids{-1, 5000}), "");
  EXPECT_EQ(make_bytes_tokenizer()->decode(Ids{-1, 257}), "");
}

TEST(Tokenizer, LooksUpAWholeWordFirstOnlyIfTheModelIgnoresMerges) {
  EXPECT_EQ(load_tokenizer(tokenizer_fixture("llama3"))->encode(" Việt").size(), 2);  // with the start token
  std::string contents = contents_of(tokenizer_fixture("llama3"));
  const std::string flag = R"("ignore_merges":true)";
  contents.replace(contents.find(flag), flag.size(), R"("ignore_merges":false)");
  const TemporaryFolder folder;
  EXPECT_GT(load_tokenizer(folder.write("tokenizer.json", contents))->encode(" Việt").size(), 2);
}

// Quadratic work on any of these would not end.
TEST(Tokenizer, TakesAMillionOfOneCharacter) {
  for (const auto& [name, prefix] :
       {std::pair{"qwen2", ""}, {"gpt2", ""}, {"llama2", "<s> "}, {"gemma", "<s>"}}) {
    const auto tokenizer = load_tokenizer(tokenizer_fixture(name));
    for (const char letter : {'A', ' ', '\n'}) {
      const std::string text(1'000'000, letter);
      EXPECT_TRUE(tokenizer->decode(tokenizer->encode(text)) == prefix + text) << name << " " << int{letter};
    }
  }
  const auto qwen = load_tokenizer(tokenizer_fixture("qwen2"));
  EXPECT_TRUE(qwen->decode(qwen->encode(repeat("\u0301\u0323", 250'000))) ==
              repeat("\u0323", 250'000) + repeat("\u0301", 250'000));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const auto tokenizer = load_tokenizer(tokenizer_fixture("gpt2"));
  for (const char* text :
       {"caf\xe9 au lait", "caf\xc3", "caf\xed\xa0\x80", "caf\xc0\x80", "caf\xf4\x90\x80\x80"}) {
    EXPECT_TRUE(refused([&] { tokenizer->encode(text); }, {"UTF-8", "byte 4"}));
  }
}

TEST(TokenizerFile, IsRefusedByTheNameOfWhatIsWrongOrUnsupported) {
  struct Case {
    const char* fixture;
    std::string from, to, message;
  };
  const Case cases[] = {
      {"qwen2", R"("BPE")", R"("Unigram")", "model.type is 'Unigram'"},
      {"qwen2", R"("NFC")", R"("NFKC")", "normalizer.type is 'NFKC'"},
      {"qwen2", R"("Split")", R"("Whitespace")", "pretokenizers[0].type is 'Whitespace'"},
      {"qwen2", R"("Split")", R"("ByteLevel")", "follows ByteLevel"},
      {"qwen2", R"("Isolated")", R"("Contiguous")", "behavior is 'Contiguous'"},
      {"qwen2", R"(\\p{L}+)", R"(\\w+)", R"(Regex uses '\w')"},
      {"qwen2", R"(\\p{L}+)", R"(\\p{Han}+)", R"(uses '\p{Han}')"},
      {"qwen2", R"(\\p{L}+)", R"(a{1,3}+)", "uses '}+"},
      {"qwen2", R"(\\p{L}+)", R"(a$)", "uses '$"},
      {"qwen2", R"(\\p{L}+)", R"(a*)", "can match the empty string"},
      {"qwen2", R"(\\p{L}+)", R"((a)", "not a valid pattern"},
      {"qwen2", R"("dropout":null)", R"("dropout":0.1)", "dropout is '0.1'"},
      {"qwen2", R"("end_of_word_suffix":null)", R"("end_of_word_suffix":"</w>")",
       "end_of_word_suffix is '</w>'"},
      {"qwen2", R"("fuse_unk":false)", R"("fuse_unk":"no")", "fuse_unk must be true or false"},
      {"qwen2", R"("merges":[)", R"("merges":[["a","zzz"],)", "merges[0] needs the token 'zzz'"},
      {"qwen2", R"("merges":[)", R"("merges":["abc",)", "merges[0] must be two tokens"},
      {"qwen2", R"("vocab":{)", R"("vocab":{"zzz":0,)", "repeats the token '!' or its id, 0"},
      {"qwen2", R"("vocab":{)", R"("vocab":{"zzz":99999999999,)", "the id of 'zzz'"},
      {"qwen2", R"("model":)", R"("other":)", "not a tokenizer.json"},
      {"qwen2", R"("model":)", R"("model")", "not valid JSON"},
      {"qwen2", R"("1.0")", repeat("[", 100) + repeat("]", 100), "nested"},
      {"qwen2", "{", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"llama2", R"("String")", R"("Regex")", "a String in Replace"},
      {"llama2", R"("TemplateProcessing")", R"("RobertaProcessing")",
       "post_processor.type is 'RobertaProcessing'"},
      {"mistral", R"("first")", R"("second")", "prepend_scheme is 'second'"},
      {"unknown", R"("unk_token":"<unk>")", R"("unk_token":"<?>")", "unk_token is not in model.vocab"},
  };
  const TemporaryFolder folder;
  for (const Case& test : cases) {
    std::string contents = contents_of(tokenizer_fixture(test.fixture));
    contents.replace(contents.find(test.from), test.from.size(), test.to);
    const auto path = folder.write("tokenizer.json", contents);
    EXPECT_TRUE(refused([&] { load_tokenizer(path); }, {path.string(), test.message}));
  }
  EXPECT_TRUE(refused([] { load_tokenizer(TemporaryFolder().path()); }, {"a tokenizer.json is needed"}));
  const TemporaryFolder mistral;
  for (const auto& path : {mistral.write("tekken.json", "{}"), mistral.path()})
    EXPECT_TRUE(refused([&] { load_tokenizer(path); }, {"tekken.json", "save_pretrained"}));
}

TEST(TokenizerFile, TakesItsEndTokenFromTheFirstFileThatNamesOne) {
  const TemporaryFolder folder;
  folder.write("tokenizer.json", contents_of(tokenizer_fixture("llama2")));
  const auto end = [&] { return load_tokenizer(folder.path())->end_of_sequence(); };
  EXPECT_EQ(end(), std::nullopt);
  const std::string first_fingerprint = load_tokenizer(folder.path())->fingerprint();
  folder.write("config.json", R"({"eos_token_id": [7, 8]})");
  EXPECT_EQ(end(), 7);
  EXPECT_NE(load_tokenizer(folder.path())->fingerprint(), first_fingerprint);
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "<s>"}})");
  EXPECT_EQ(end(), 1);
  folder.write("tokenizer_config.json", R"({"eos_token": "</s>", "added_tokens_decoder": {}})");
  EXPECT_EQ(end(), 2);
  folder.write("tokenizer_config.json", R"({"eos_token": "<stop>", "added_tokens_decoder": {}})");
  EXPECT_TRUE(refused(end, {"no token '<stop>'", "eos_token"}));
}

TEST(TokenizerFile, IsSavedWithItsCompanionsAfterTheSourceHasGone) {
  const std::vector<std::pair<std::string, std::string>> files = {
      {"tokenizer.json", contents_of(tokenizer_fixture("qwen2"))},
      {"merges.txt", "a b"},
      {"chat_template.jinja", "{{ messages }}"}};
  std::unique_ptr<Tokenizer> tokenizer;
  {
    const TemporaryFolder source;
    for (const auto& [name, contents] : files) source.write(name, contents);
    tokenizer = load_tokenizer(source.path());
  }
  const TemporaryFolder target;
  tokenizer->save(target.path() / "new");
  for (const auto& [name, contents] : files) EXPECT_EQ(contents_of(target.path() / "new" / name), contents);
}

TEST(TokenizerFile, KeepsAnEndTokenThatOnlyTheModelNamed) {
  const TemporaryFolder source, target;
  source.write("tokenizer.json", contents_of(tokenizer_fixture("llama2")));
  source.write("config.json", R"({"eos_token_id": 2})");
  load_tokenizer(source.path())->save(target.path());
  EXPECT_EQ(load_tokenizer(target.path())->end_of_sequence(), 2);
}

TEST(BytesTokenizer, LoadsFromItsSavedFilesWithTheSameIds) {
  const auto bytes = make_bytes_tokenizer();
  EXPECT_EQ(bytes->encode("aé\n"), (Ids{97, 195, 169, 10}));
  const TemporaryFolder folder;
  bytes->save(folder.path());
  const auto loaded = load_tokenizer(folder.path());
  EXPECT_EQ(loaded->vocabulary_size(), 257);
  EXPECT_EQ(loaded->end_of_sequence(), 256);
  Ids every_id(257);
  std::iota(every_id.begin(), every_id.end(), 0);
  EXPECT_EQ(loaded->decode(every_id), bytes->decode(every_id));
  const std::string text = mixed_text(sample_texts(), 3, 5000) + bytes->decode(Ids{256});
  EXPECT_EQ(loaded->encode(text), bytes->encode(text));
  EXPECT_GT(loaded->find_cut(text), 0);
}

}  // namespace
}  // namespace strata
