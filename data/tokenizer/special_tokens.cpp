#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "data/text.h"
#include "data/tokenizer/resolve.h"

namespace strata::data {
namespace {

// In the order in which new ones get their ids.
constexpr std::string_view kTokenNames[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                            "pad_token", "cls_token", "mask_token"};

// What a class of `transformers` takes where no file names the token.
std::string default_token(std::string_view class_name, std::string_view name) {
  constexpr const char* kEnd = "<|endoftext|>";
  constexpr struct {
    const char *class_name, *bos, *eos, *unk, *pad;
  } kClasses[] = {{"GPT2Tokenizer", kEnd, kEnd, kEnd, ""},
                  {"GPTNeoXTokenizer", kEnd, kEnd, kEnd, "<|padding|>"},
                  {"Qwen2Tokenizer", "", kEnd, kEnd, kEnd},
                  {"Qwen3_5Tokenizer", "", kEnd, kEnd, kEnd},
                  {"LlamaTokenizer", "<s>", "</s>", "<unk>", ""},
                  {"CodeLlamaTokenizer", "<s>", "</s>", "<unk>", ""},
                  {"GemmaTokenizer", "<bos>", "<eos>", "<unk>", "<pad>"}};
  for (const auto& known : kClasses) {
    if (class_name != known.class_name) continue;
    if (name == "bos_token" || name == "eos_token") return name == "bos_token" ? known.bos : known.eos;
    if (name == "unk_token" || name == "pad_token") return name == "unk_token" ? known.unk : known.pad;
  }
  return "";
}

class TokenGatherer {
 public:
  TokenGatherer(const Section& root, const Vocabulary& vocabulary, const Companions& companions)
      : root_(root),
        vocabulary_(vocabulary),
        companions_(companions),
        config_(companions[Companions::kConfig]),
        map_(companions[Companions::kSpecialTokens]),
        reads_older_files_(!config_["added_tokens_decoder"].exists()),
        next_id_(static_cast<int32_t>(vocabulary.token_count())) {}

  SpecialTokens run() {
    for (const Section& item : root_["added_tokens"].items()) {
      AddedToken token = read_added_token(item);
      if (places_.contains(token.content)) item.refuse(fmt::format("repeats {}", quote(token.content)));
      add(std::move(token));
    }
    result_.changes_ids = false;
    if (reads_older_files_) {
      add_older_list();
    } else {
      add_decoder();
    }
    for (const std::string_view name : kTokenNames) add_usual(std::string(name));
    add_others(config_);
    if (reads_older_files_) add_others(map_);
    return std::move(result_);
  }

 private:
  bool has(const std::string& content) const {
    return places_.contains(content) || vocabulary_.find(content) != Vocabulary::kNone;
  }

  // Does nothing if it is there. As in `transformers`, a token gets its id in the vocabulary or else the next
  // free one, whatever a file says.
  void add(AddedToken token) {
    if (token.content.empty() || !places_.emplace(token.content, result_.added.size()).second) return;
    token.id = vocabulary_.find(token.content);
    if (token.id == Vocabulary::kNone) token.id = next_id_++;
    result_.added.push_back(std::move(token));
    result_.changes_ids = true;
  }

  // Its options replace those in tokenizer.json.
  void add_decoder() {
    std::map<int64_t, AddedToken> listed;
    for (const auto& [key, item] : config_["added_tokens_decoder"].members()) {
      const std::optional<int64_t> id = parse_integer(key);
      if (!id) item.refuse("must be named by a token id");
      listed[*id] = read_added_token(item);
    }
    const bool splits = config_["split_special_tokens"].flag(false);
    const auto options = [&](const AddedToken& token) {
      return std::tuple(token.normalized, token.lstrip, token.rstrip, token.single_word,
                        splits && token.special);
    };
    for (auto& [id, token] : listed) {
      if (token.content.empty()) continue;
      add(token);
      AddedToken& known = result_.added[places_.at(token.content)];
      result_.changes_ids = result_.changes_ids || options(known) != options(token);
      token.id = known.id;
      known = std::move(token);
    }
  }

  // added_tokens.json gives only texts and ids, and yields to tokenizer.json for an id that both have.
  void add_older_list() {
    std::map<int32_t, AddedToken> listed;
    for (const auto& [content, id] : companions_[Companions::kAddedTokens].members()) {
      if (content.size() > AddedToken::kMaxBytes) id.refuse("is too long for a token");
      const bool is_special = std::ranges::any_of(kTokenNames, [&, &text = content](std::string_view name) {
        return content_of(entry_for(name)) == text;
      });
      listed[id.token_id()] = {.content = content, .special = is_special, .normalized = !is_special};
    }
    for (const AddedToken& token : result_.added) listed.erase(token.id);
    for (auto& [id, token] : listed) add(std::move(token));
  }

  static std::string content_of(const Section& entry) {
    return entry.is_null() ? "" : read_added_token(entry).content;
  }

  // special_tokens_map.json overrules a config without added_tokens_decoder, and is ignored beside one with
  // it.
  Section entry_for(std::string_view name) const {
    return reads_older_files_ && map_[name].exists() ? map_[name] : config_[name];
  }

  void add_usual(const std::string& name) {
    NamedToken named{.name = name, .stated = content_of(config_[name])};
    if (named.stated.empty()) named.stated = content_of(map_[name]);
    const Section entry = entry_for(name);
    AddedToken token{.special = true};
    if (!entry.is_null()) token = read_added_token(entry, true);
    // A default that the vocabulary lacks shows that the class is another tokenizer's.
    if (const std::string usual = default_token(companions_.class_name(), name);
        !entry.exists() && has(usual))
      token.content = usual;
    const bool is_end = name == "eos_token";
    if (is_end && named.stated.empty()) named.stated = end_token_of_model();
    if (is_end && token.content.empty()) token.content = named.stated;  // training cannot do without one
    named.content = token.content;
    if (is_end && !named.content.empty() && !has(named.content)) {
      root_.refuse(
          fmt::format("has no token {}, which the files beside it name as eos_token", quote(named.content)));
    }
    add(std::move(token));
    if (is_end && !named.content.empty())
      result_.end_of_sequence = result_.added[places_.at(named.content)].id;
    result_.named.push_back(std::move(named));
  }

  std::string end_token_of_model() const {
    const Section model = companions_[Companions::kModelConfig];
    const Section ids = (model["eos_token_id"].is_null() ? model["text_config"] : model)["eos_token_id"];
    if (ids.is_null() || (ids.is_list() && ids.items().empty())) return "";
    const int32_t id = (ids.is_list() ? ids.items().front() : ids).token_id();
    const auto added = std::ranges::find(result_.added, id, &AddedToken::id);
    return added != result_.added.end() ? added->content : std::string(vocabulary_.spelling(id));
  }

  // The special tokens of the model's own, with a name or without.
  void add_others(const Section& file) {
    for (const auto& [key, entry] : file.members()) {
      const bool is_collection = key == "additional_special_tokens" || key == "extra_special_tokens" ||
                                 key == "model_specific_special_tokens";
      if (is_collection && entry.is_list()) {
        for (const Section& item : entry.items()) add_other("", item);
      } else if (is_collection) {
        for (const auto& [name, item] : entry.members()) add_other(name, item);
      } else if (key.ends_with("_token") && (entry.is_text() || entry.is_object())) {
        add_other(key, entry);
      }
    }
  }

  void add_other(const std::string& name, const Section& entry) {
    if (entry.is_null() || std::ranges::count(result_.named, name, &NamedToken::name) > 0) return;
    AddedToken token = read_added_token(entry, true);
    if (!name.empty()) {
      result_.named.push_back({.name = name, .content = token.content});
    } else if (std::ranges::count(result_.unnamed, token.content) == 0) {
      result_.unnamed.push_back(token.content);
    }
    add(std::move(token));
  }

  const Section& root_;
  const Vocabulary& vocabulary_;
  const Companions& companions_;
  Section config_;
  Section map_;
  bool reads_older_files_;
  int32_t next_id_;
  std::unordered_map<std::string, size_t> places_;  // in result_.added, by content
  SpecialTokens result_;
};

}  // namespace

SpecialTokens gather_special_tokens(const Section& root, const Vocabulary& vocabulary,
                                    const Companions& companions) {
  return TokenGatherer(root, vocabulary, companions).run();
}

bool is_usual_token_name(std::string_view name) {
  return std::ranges::count(kTokenNames, name) > 0;
}

}  // namespace strata::data
