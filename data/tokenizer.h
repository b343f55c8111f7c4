#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace strata::data {

// Which ends of its document a stretch of text touches.
struct DocumentEnds {
  bool start = true;
  bool end = true;
};

struct TextSpan {
  size_t begin;
  size_t end;
};

// Contents by path within a folder.
using FolderContents = std::map<std::string, std::string>;

// A special token that a chat template knows by name.
struct NamedToken {
  std::string name;     // such as bos_token
  std::string content;  // as `transformers` takes it; empty if there is none
  std::string stated;   // as the first file that has the name spells it; see ChatTemplate::fingerprint
};

struct TemplateSource {
  std::string text;  // empty if there is none
  std::string origin;
};

// By name: "default", "tool_use" or any other.
using ChatTemplates = std::map<std::string, TemplateSource>;

// Every const method is safe from several threads at once.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // As `AutoTokenizer` encodes with its special tokens: a start token is added if tokenizer.json says so.
  std::vector<int32_t> encode(std::string_view text) const {
    std::vector<int32_t> ids;
    encode_part(text, {}, ids);
    return ids;
  }

  // Appends the ids of one part of a document. Parts made with find_cut give the ids of the whole.
  virtual void encode_part(std::string_view text, DocumentEnds ends, std::vector<int32_t>& ids) const = 0;

  // Adds no special tokens. Each of `spans`, which are in order and apart, turns from bytes of the text into
  // the ids that overlap those. The text of the end-of-sequence token is that token even with
  // split_special_tokens, since a template has no other way to end a turn.
  virtual std::vector<int32_t> encode_spans(std::string_view text, std::span<TextSpan> spans) const = 0;

  // An offset, late in `text`, at which any document that contains `text` may be cut; 0 if none is found.
  // `text` may begin and end in the middle of a character.
  virtual size_t find_cut(std::string_view text) const = 0;

  // The bytes of the tokens, special ones included. An id without a token gives nothing.
  virtual std::string decode(std::span<const int32_t> ids) const = 0;

  virtual int64_t vocabulary_size() const = 0;  // the highest id + 1
  virtual std::optional<int32_t> end_of_sequence() const = 0;
  virtual bool is_added(int32_t id) const = 0;  // found in text whole, as an end-of-turn token is

  // Differs whenever the ids of some text would.
  virtual std::string fingerprint() const = 0;

  // Whether that rule of encode_spans sets the ids of a tokenizer.json apart from those of `AutoTokenizer`.
  bool finds_split_end() const { return finds_split_end_; }

  const std::vector<NamedToken>& named_tokens() const { return named_tokens_; }
  TemplateSource chat_template(const std::string& name) const;

  // Replaces every chat template.
  void set_chat_template(std::string source);

  // The `model_type` of the config.json beside which the files will be saved, or that of its text_config.
  void set_model_type(std::string type) { model_type_ = std::move(type); }

  // The files from which `AutoTokenizer`, in versions 4 and 5 of `transformers`, and load_tokenizer get these
  // very ids and templates. None is in a subfolder.
  FolderContents files() const;
  void save(const std::filesystem::path& folder) const;

 protected:
  FolderContents files_;  // without the chat templates
  std::vector<NamedToken> named_tokens_;
  ChatTemplates chat_templates_;
  bool finds_split_end_ = false;
  std::string qwen_class_;  // the class of Qwen's that would rebuild it unchanged, if any

 private:
  std::string model_type_;
};

// Ids 0 to 255 are bytes, and 256 ends a sequence.
std::unique_ptr<Tokenizer> make_bytes_tokenizer();

// `path` is a tokenizer.json, or a folder with one. The files beside it count too, as docs/tokenizers.md
// says.
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& path);

}  // namespace strata::data
