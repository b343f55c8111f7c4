#include "core/json.h"
#include "data/tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "data/tokenizer/vocabulary.h"

namespace strata::data {
namespace {

constexpr int32_t kEndId = 256;
constexpr const char* kEndToken = "<|endoftext|>";

// A byte-level BPE without merges.
Json describe_as_bpe() {
  Json::Object vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    std::string letter;
    append_utf8(kLetterOfByte[byte], letter);
    vocabulary.emplace_back(letter, byte);
  }
  vocabulary.emplace_back(kEndToken, kEndId);
  const Json end =
      Json::Object{{"id", kEndId},    {"content", kEndToken}, {"single_word", false}, {"lstrip", false},
                   {"rstrip", false}, {"normalized", false},  {"special", true}};
  const Json byte_level = Json::Object{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  return Json::Object{
      {"version", "1.0"},
      {"truncation", Json()},
      {"padding", Json()},
      {"added_tokens", Json::Array(1, end)},
      {"normalizer", Json()},
      {"pre_tokenizer", byte_level},
      {"post_processor", Json()},
      {"decoder", byte_level},
      {"model", Json::Object{{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", Json::Array()}}}};
}

class BytesTokenizer final : public Tokenizer {
 public:
  BytesTokenizer() {
    // With split_special_tokens, text that spells the end token stays bytes, as it does here.
    const Json config = Json::Object{{"tokenizer_class", "PreTrainedTokenizerFast"},
                                     {"eos_token", kEndToken},
                                     {"split_special_tokens", true},
                                     {"model_input_names", Json::Array{"input_ids", "attention_mask"}},
                                     {"clean_up_tokenization_spaces", false}};
    files_ = {{"tokenizer.json", describe_as_bpe().dump(2) + "\n"},
              {"tokenizer_config.json", config.dump(2) + "\n"}};
    named_tokens_ = {{"eos_token", kEndToken, kEndToken}};
  }

  void encode_part(std::string_view text, DocumentEnds /*ends*/, std::vector<int32_t>& ids) const override {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    ids.insert(ids.end(), bytes, bytes + text.size());
  }

  std::vector<int32_t> encode_spans(std::string_view text, std::span<TextSpan> spans) const override {
    std::vector<int32_t> ids;
    size_t done = 0;
    const auto encode_until = [&](size_t end) {
      while (done < end) {  // a template's eos_token must end a turn, so here its text is the token
        const bool is_end = text.substr(done).starts_with(kEndToken);
        ids.push_back(is_end ? kEndId : static_cast<unsigned char>(text[done]));
        done += is_end ? std::string_view(kEndToken).size() : 1;
      }
      return ids.size();
    };
    for (TextSpan& span : spans) span = {encode_until(span.begin), encode_until(span.end)};
    encode_until(text.size());
    return ids;
  }

  size_t find_cut(std::string_view text) const override {
    const std::string_view whole = whole_characters(text);
    return whole.empty() ? 0 : whole.data() + whole.size() - text.data();
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id == kEndId) text += kEndToken;
      if (id >= 0 && id < kEndId) text += static_cast<char>(id);
    }
    return text;
  }

  int64_t vocabulary_size() const override { return kEndId + 1; }
  std::optional<int32_t> end_of_sequence() const override { return kEndId; }
  bool is_added(int32_t id) const override { return id == kEndId; }
  std::string fingerprint() const override { return "bytes"; }
};

}  // namespace

std::unique_ptr<Tokenizer> make_bytes_tokenizer() {
  return std::make_unique<BytesTokenizer>();
}

}  // namespace strata::data
