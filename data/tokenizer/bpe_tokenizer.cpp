// The tokenizer that a tokenizer.json describes. Text goes through
//   added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> BPE -> template.

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "core/file.h"
#include "core/hash.h"
#include "core/text.h"
#include "data/text.h"
#include "data/tokenizer.h"
#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/normalizer.h"
#include "data/tokenizer/pre_tokenizer.h"
#include "data/tokenizer/resolve.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

constexpr int kAlgorithmVersion = 1;  // raise it when a change here alters any ids
constexpr size_t kMaxTextBytes = size_t{256} << 20;

// The special tokens that the "post_processor" puts around a document.
struct Template {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

Template read_template(const Section& post_processor) {
  Template result;
  int texts = 0;
  for (const Section& step : post_processor.steps("processors")) {
    const std::string type = step["type"].text();
    if (type == "ByteLevel") continue;  // it changes only offsets
    if (type != "TemplateProcessing") step["type"].refuse_unsupported("ByteLevel and TemplateProcessing");
    for (const Section& piece : step["single"].items()) {
      if (!piece["Sequence"].is_null()) {
        ++texts;
        continue;
      }
      const Section ids = step["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"];
      if (ids.is_null()) ids.refuse("is missing");
      for (const Section& id : ids.items())
        (texts == 0 ? result.before : result.after).push_back(id.token_id());
    }
    if (texts != 1) step["single"].refuse_unsupported("one template that has the text once");
  }
  return result;
}

// Where no family's pattern has a match that runs across, or looks across, whatever is further away.
bool is_plain_word_end(char32_t before, char32_t after) {
  if (after == ' ') return !is_white_space(before);
  return is_letter_or_number(before) && (is_white_space(after) || (is_punctuation(after) && after != '\''));
}

void check_text(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw InputError("The text is {}, and the limit for encoding at once is {}.",
                     format_bytes(std::ssize(text)), format_bytes(kMaxTextBytes));
  }
  if (const size_t valid = valid_utf8_bytes(text); valid < text.size())
    throw InputError("The text is not valid UTF-8 at byte {}.", valid + 1);
}

class BpeTokenizer final : public Tokenizer {
 public:
  BpeTokenizer(TokenizerFile& file, const Section& root, ResolvedTokenizer resolved)
      : normalizer_(root["normalizer"]),
        pre_tokenizer_(root["pre_tokenizer"]),
        bpe_(root["model"], std::move(file.vocabulary), file.merges, pre_tokenizer_.is_byte_level()),
        template_(read_template(root["post_processor"])),
        space_marker_(normalizer_.space_marker().empty() ? pre_tokenizer_.space_marker()
                                                         : normalizer_.space_marker()),
        vocabulary_size_(bpe_.vocabulary().id_limit()) {
    end_of_sequence_ = resolved.tokens.end_of_sequence;
    add_tokens(std::move(resolved.tokens.added), resolved.splits_special_tokens);
    for (const auto* ids : {&template_.before, &template_.after}) {
      for (const int32_t id : *ids) vocabulary_size_ = std::max<int64_t>(vocabulary_size_, id + 1);
    }
    fingerprint_ = digest(fmt::format(
        "{} {} {} {} {}", kAlgorithmVersion, digest(resolved.files.at("tokenizer.json")),
        end_of_sequence_.value_or(-1), resolved.splits_special_tokens, Pattern::unicode_version()));
    files_ = std::move(resolved.files);
    named_tokens_ = std::move(resolved.tokens.named);
    chat_templates_ = std::move(resolved.chat_templates);
    qwen_class_ = std::move(resolved.qwen_class);
  }

  void encode_part(std::string_view text, DocumentEnds ends, std::vector<int32_t>& ids) const override {
    check_text(text);
    std::unique_ptr<Bpe::Workspace> workspace = borrow_workspace();
    if (ends.start) ids.insert(ids.end(), template_.before.begin(), template_.before.end());
    split(
        {text, ends.start ? Stretch::After::kNothing : Stretch::After::kCut},
        [&](std::string_view word) { bpe_.encode(word, *workspace, ids); },
        [&](int32_t id, TextSpan /*where*/) { ids.push_back(id); });
    if (ends.end) ids.insert(ids.end(), template_.after.begin(), template_.after.end());
    return_workspace(std::move(workspace));
  }

  // Added tokens have known places. Between them, the normalizer may have changed the text, so an edge is
  // found by encoding up to it and comparing decoded lengths.
  std::vector<int32_t> encode_spans(std::string_view text, std::span<TextSpan> spans) const override {
    check_text(text);
    std::unique_ptr<Bpe::Workspace> workspace = borrow_workspace();
    const auto append = [&](Stretch stretch, std::vector<int32_t>& into) {
      split_between_raw_tokens(
          stretch, [&](std::string_view word) { bpe_.encode(word, *workspace, into); },
          [&](int32_t id, TextSpan /*where*/) { into.push_back(id); });
    };
    std::vector<int32_t> ids;
    size_t next = 0;  // counts the edges of spans; the odd ones are ends
    const auto edge = [&]() -> size_t& {
      return next % 2 == 0 ? spans[next / 2].begin : spans[next / 2].end;
    };
    const auto has_edge_before = [&](size_t offset) { return next < 2 * spans.size() && edge() < offset; };
    const auto on_text = [&](Stretch stretch) {
      size_t token = ids.size(), done = stretch.text.data() - text.data();
      const size_t end = done + stretch.text.size();
      append(stretch, ids);
      Stretch::After after = stretch.after;
      for (int64_t behind = 0; has_edge_before(end); ++next) {  // decoded bytes from `token` to the edge
        if (edge() > done) {
          std::vector<int32_t> part;
          append({text.substr(done, edge() - done), std::exchange(after, Stretch::After::kCut)}, part);
          behind += std::ssize(decode(part));
          done = edge();
        }
        for (int64_t bytes = 0;
             token < ids.size() && (bytes = std::ssize(decode({&ids[token], 1}))) <= behind; ++token)
          behind -= bytes;
        edge() = std::min(ids.size(), token + (next % 2 == 1 && behind > 0 ? 1 : 0));
      }
    };
    (finds_split_end_ ? raw_tokens_and_end_ : raw_tokens_)
        .split({text}, on_text, [&](int32_t id, TextSpan where) {
          for (; has_edge_before(where.end); ++next)
            edge() = ids.size() + (next % 2 == 1 && edge() > where.begin ? 1 : 0);
          ids.push_back(id);
        });
    for (; next < 2 * spans.size(); ++next) edge() = ids.size();
    return_workspace(std::move(workspace));
    return ids;
  }

  size_t find_cut(std::string_view text) const override {
    constexpr int kMaxTrials = 64;
    int trials = 0;
    for (size_t cut = text.size() - std::min(text.size(), reach_); cut >= reach_ && trials < kMaxTrials;
         --cut) {
      if (is_continuation_byte(text[cut])) continue;
      const std::string_view around = whole_characters(text.substr(cut - reach_, 2 * reach_));
      const size_t middle = text.data() + cut - around.data();
      const std::string_view near = whole_characters(text.substr(cut - 8, 16));
      if (valid_utf8_bytes(near) < near.size()) return 0;
      if (!is_plain_word_end(character_before(text, cut).code, character_at(text, cut).code)) continue;
      if (valid_utf8_bytes(around) < around.size()) return 0;
      if (outline(around) == outline(around.substr(0, middle)) + outline(around.substr(middle))) return cut;
      ++trials;
    }
    return 0;
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string text, token;
    for (const int32_t id : ids) {
      if (const auto added = added_contents_.find(id); added != added_contents_.end()) {
        text += added->second;
        continue;
      }
      token.clear();
      bpe_.append_text(id, token);
      text += space_marker_.empty() ? token : replace_all(token, space_marker_, " ");
    }
    return text;
  }

  int64_t vocabulary_size() const override { return vocabulary_size_; }
  std::optional<int32_t> end_of_sequence() const override { return end_of_sequence_; }
  std::string fingerprint() const override { return fingerprint_; }
  bool is_added(int32_t id) const override { return added_contents_.contains(id); }

 private:
  using TokenSink = std::function<void(int32_t, TextSpan)>;

  void add_tokens(std::vector<AddedToken> tokens, bool splits_special_tokens) {
    std::vector<AddedToken> raw, normalized, end;
    for (AddedToken& token : tokens) {
      added_contents_[token.id] = token.content;
      vocabulary_size_ = std::max<int64_t>(vocabulary_size_, token.id + 1);
      if (token.special && splits_special_tokens) {
        if (token.id == end_of_sequence_) end.push_back(std::move(token));
        continue;
      }
      std::string storage;
      if (token.normalized) token.content = std::string(normalizer_.apply({token.content}, storage));
      reach_ = std::max(reach_, 4 * token.content.size());  // normalizing may shorten text threefold
      (token.normalized ? normalized : raw).push_back(std::move(token));
    }
    finds_split_end_ = !end.empty();
    if (finds_split_end_) {
      end.insert(end.end(), raw.begin(), raw.end());
      raw_tokens_and_end_ = AddedTokenFinder(std::move(end));
    }
    raw_tokens_ = AddedTokenFinder(std::move(raw));
    normalized_tokens_ = AddedTokenFinder(std::move(normalized));
  }

  // Everything before BPE: reports the words and the added tokens, in order.
  void split(Stretch whole, const PreTokenizer::WordSink& on_word, const TokenSink& on_token) const {
    raw_tokens_.split(
        whole, [&](Stretch stretch) { split_between_raw_tokens(stretch, on_word, on_token); }, on_token);
  }

  void split_between_raw_tokens(Stretch raw, const PreTokenizer::WordSink& on_word,
                                const TokenSink& on_token) const {
    const PreTokenizer::WordSink on_long_word = [&](std::string_view word) {
      for (size_t bytes = 0; !word.empty(); word.remove_prefix(bytes)) {
        bytes = bpe_.independent_prefix(word);
        on_word(word.substr(0, bytes));
      }
    };
    const auto on_normalized = [&](Stretch stretch) {
      pre_tokenizer_.split(stretch, pre_tokenizer_.makes_short_words() ? on_word : on_long_word);
    };
    std::string storage;
    normalized_tokens_.split({normalizer_.apply(raw, storage), raw.after}, on_normalized, on_token);
  }

  // The words and added tokens of text from the middle of a document, written so that they can be compared.
  std::string outline(std::string_view text) const {
    std::string outline;
    split(
        {text, Stretch::After::kCut}, [&](std::string_view word) { outline.append(word) += '\xff'; },
        [&](int32_t id, TextSpan /*where*/) { outline.append(std::to_string(id)) += '\xfe'; });
    return outline;
  }

  std::unique_ptr<Bpe::Workspace> borrow_workspace() const {
    std::unique_lock lock(mutex_);
    if (idle_workspaces_.empty()) {
      lock.unlock();
      return std::make_unique<Bpe::Workspace>();
    }
    std::unique_ptr<Bpe::Workspace> workspace = std::move(idle_workspaces_.back());
    idle_workspaces_.pop_back();
    return workspace;
  }

  void return_workspace(std::unique_ptr<Bpe::Workspace> workspace) const {
    const std::lock_guard lock(mutex_);
    idle_workspaces_.push_back(std::move(workspace));
  }

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Bpe bpe_;
  Template template_;
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder raw_tokens_and_end_;
  AddedTokenFinder normalized_tokens_;
  std::unordered_map<int32_t, std::string> added_contents_;
  std::string space_marker_;
  int64_t vocabulary_size_;
  size_t reach_ = 256;  // how many bytes on each side of a cut are tried
  std::optional<int32_t> end_of_sequence_;
  std::string fingerprint_;

  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Bpe::Workspace>> idle_workspaces_;
};

}  // namespace

std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& path) {
  const fs::path json = is_folder(path) ? path / "tokenizer.json" : path;
  const bool is_tekken = is_folder(path) ? !path_exists(json) && path_exists(path / "tekken.json")
                                         : path.filename() == "tekken.json";
  if (is_tekken) {
    throw InputError(
        "{}: a tokenizer.json is needed in place of Mistral's tekken.json. `transformers` converts it: "
        "AutoTokenizer.from_pretrained(folder, mistral_format=False, bos_token='<s>', eos_token='</s>', "
        "add_bos_token=True).save_pretrained(folder).",
        path.string());
  }
  if (is_folder(path) ? !path_exists(json) : json.extension() == ".model") {
    throw InputError(
        "{}: a tokenizer.json is needed. If there is only a tokenizer.model or vocab.json, `transformers` "
        "converts it: AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
        path.string());
  }
  std::string contents = read_tokenizer_file(json);
  // Python would refuse a byte-order mark in the saved file.
  if (contents.starts_with(kByteOrderMark)) contents.erase(0, kByteOrderMark.size());
  TokenizerFile file = TokenizerFile::parse(contents, json.string());
  ResolvedTokenizer resolved = resolve_tokenizer(std::move(contents), file, json);
  return std::make_unique<BpeTokenizer>(file, Section(file.settings, json.string()), std::move(resolved));
}

}  // namespace strata::data
