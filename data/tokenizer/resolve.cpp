#include "data/tokenizer/resolve.h"

#include <algorithm>

#include "data/text.h"
#include "data/tokenizer/pre_tokenizer.h"

namespace strata::data {
namespace {

constexpr const char* kSpaceMarker = "▁";
constexpr const char* kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen35Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

bool says(const Section& entry, std::string_view text) {
  return entry.is_text() && entry.text() == text;
}

// Llama's class marks spaces as `legacy` and `add_prefix_space` say, whatever tokenizer.json has.
Json::Object llama_changes(const Section& root, const Companions& companions) {
  const Section config = companions[Companions::kConfig], old = root["pre_tokenizer"];
  const bool is_asked = !config["legacy"].flag(true) || !config["add_prefix_space"].is_null();
  const bool is_sentence_piece =
      root["model"]["byte_fallback"].flag(false) && !PreTokenizer(old).is_byte_level();
  // For a mistral model, version 5 takes the file as it is.
  if (!is_asked || !is_sentence_piece || companions.model_type() == "mistral") return {};
  const bool has_prefix = config["add_prefix_space"].flag(true);
  const char* scheme = !has_prefix ? "never" : config["legacy"].flag(false) ? "always" : "first";
  if (root["normalizer"].steps("normalizers").empty() && says(old["type"], "Metaspace") &&
      says(old["prepend_scheme"], scheme) && !old["split"].flag(true))
    return {};
  Json::Array decoders = {
      Json::Object{
          {"type", "Replace"}, {"pattern", Json::Object{{"String", kSpaceMarker}}}, {"content", " "}},
      Json::Object{{"type", "ByteFallback"}}, Json::Object{{"type", "Fuse"}}};
  if (has_prefix)
    decoders.emplace_back(Json::Object{{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"normalizer", Json()},
          {"pre_tokenizer", Json::Object{{"type", "Metaspace"},
                                         {"replacement", kSpaceMarker},
                                         {"prepend_scheme", scheme},
                                         {"split", false}}},
          {"decoder", Json::Object{{"type", "Sequence"}, {"decoders", std::move(decoders)}}}};
}

// GPT-2's class takes `add_prefix_space` from the config alone.
Json::Object gpt2_changes(const Section& root, const Companions& companions) {
  const Section old = root["pre_tokenizer"];
  const bool has_prefix = companions[Companions::kConfig]["add_prefix_space"].flag(false);
  if (!says(old["type"], "ByteLevel") || old["add_prefix_space"].flag(true) == has_prefix) return {};
  return {{"pre_tokenizer", Json::Object{{"type", "ByteLevel"},
                                         {"add_prefix_space", has_prefix},
                                         {"trim_offsets", true},
                                         {"use_regex", old["use_regex"].flag(true)}}}};
}

bool has_qwens_stages(const Section& root, std::string_view pattern) {
  const std::vector<Section> steps = root["pre_tokenizer"].steps("pretokenizers");
  const Section model = root["model"];
  return says(root["normalizer"]["type"], "NFC") && steps.size() == 2 &&
         says(steps[0]["pattern"]["Regex"], pattern) && says(steps[0]["behavior"], "Isolated") &&
         says(steps[1]["type"], "ByteLevel") && !steps[1]["add_prefix_space"].flag(true) &&
         !steps[1]["use_regex"].flag(true) && model["unk_token"].is_null() &&
         !model["byte_fallback"].flag(false) && !model["ignore_merges"].flag(false);
}

// Qwen3.5's files come to have Qwen2's pattern when Qwen2's class saves them. Its own class puts that right.
Json::Object qwen35_changes(const Section& root) {
  if (!has_qwens_stages(root, kQwen2Pattern)) return {};
  Json::Array steps = {
      Json::Object{{"type", "Split"},
                   {"pattern", Json::Object{{"Regex", kQwen35Pattern}}},
                   {"behavior", "Isolated"},
                   {"invert", false}},
      Json::Object{
          {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}}};
  return {{"pre_tokenizer", Json::Object{{"type", "Sequence"}, {"pretokenizers", std::move(steps)}}}};
}

Json describe(const AddedToken& token) {
  return Json::Object{{"content", token.content},       {"single_word", token.single_word},
                      {"lstrip", token.lstrip},         {"rstrip", token.rstrip},
                      {"normalized", token.normalized}, {"special", token.special}};
}

Json::Object changes_to(const Section& root, const Companions& companions, const SpecialTokens& tokens) {
  const std::string name = companions.class_name();
  Json::Object changes;
  if (name == "LlamaTokenizer") changes = llama_changes(root, companions);
  if (name == "GPT2Tokenizer" || name == "GPTNeoXTokenizer") changes = gpt2_changes(root, companions);
  if (name == "Qwen3_5Tokenizer") changes = qwen35_changes(root);
  if (!tokens.changes_ids) return changes;
  Json::Array list;
  for (const AddedToken& token : tokens.added) list.emplace_back(describe(token)).set("id", token.id);
  changes.emplace_back("added_tokens", std::move(list));
  return changes;
}

// The class of Qwen's that would rebuild the tokenizer unchanged, or "".
std::string qwen_class(const Section& root, const SpecialTokens& tokens) {
  const auto has_options = [](const AddedToken& token) {  // which the classes clear
    return token.special && (token.normalized || token.lstrip || token.rstrip || token.single_word);
  };
  if (std::ranges::any_of(tokens.added, has_options)) return "";
  return has_qwens_stages(root, kQwen2Pattern)    ? "Qwen2Tokenizer"
         : has_qwens_stages(root, kQwen35Pattern) ? "Qwen3_5Tokenizer"
                                                  : "";
}

// The members of special_tokens_map.json, which the config repeats.
Json::Object token_names(const SpecialTokens& tokens) {
  Json::Object names;
  for (const NamedToken& token : tokens.named) {
    if (!token.content.empty()) names.emplace_back(token.name, token.content);
  }
  if (!tokens.unnamed.empty())
    names.emplace_back("additional_special_tokens",
                       Json::Array(tokens.unnamed.begin(), tokens.unnamed.end()));
  return names;
}

// The source's config, for the one class that takes tokenizer.json as it is.
Json config_to_save(const Section& root, const Companions& companions, const SpecialTokens& tokens) {
  // These would change the tokenizer again, name files of the source, or are written anew in a form that both
  // versions read.
  constexpr std::string_view kDropped =
      "add_bos_token add_eos_token add_prefix_space legacy from_slow fix_mistral_regex backend "
      "auto_map tokenizer_file vocab_file merges_file "
      "chat_template additional_special_tokens extra_special_tokens model_specific_special_tokens";
  Json::Object kept = *companions.json(Companions::kConfig).object();
  std::erase_if(kept, [&](const auto& member) { return is_among(kDropped, member.first); });
  Json config = std::move(kept);
  config.set("tokenizer_class", "PreTrainedTokenizerFast");

  // In version 4, that class adds token_type_ids, which `generate` refuses, and overrules ByteLevel's prefix.
  config.set("model_input_names", Json::Array{"input_ids", "attention_mask"});
  if (says(root["pre_tokenizer"]["type"], "ByteLevel"))
    config.set("add_prefix_space", root["pre_tokenizer"]["add_prefix_space"].flag(true));
  if (is_among("LlamaTokenizer GemmaTokenizer", companions.class_name()) &&
      config.find("padding_side") == nullptr)
    config.set("padding_side", "left");

  Json::Object decoder, own_names;
  for (const AddedToken& token : tokens.added)
    decoder.emplace_back(std::to_string(token.id), describe(token));
  config.set("added_tokens_decoder", std::move(decoder));
  for (const NamedToken& token : tokens.named) {
    if (token.content.empty()) config.set(token.name, Json());  // so that no class's default applies
    if (!token.content.empty() && !is_usual_token_name(token.name))
      own_names.emplace_back(token.name, token.content);
  }
  for (auto& [name, value] : token_names(tokens)) config.set(name, std::move(value));
  if (!own_names.empty()) config.set("extra_special_tokens", std::move(own_names));
  return config;
}

}  // namespace

ResolvedTokenizer resolve_tokenizer(std::string contents, TokenizerFile& file,
                                    const std::filesystem::path& path) {
  const Companions companions(path.parent_path(), has_part(contents, R"("ByteLevel")"));
  const Section root(file.settings, path);
  SpecialTokens tokens = gather_special_tokens(root, file.vocabulary, companions);
  const Json::Object changes = changes_to(root, companions, tokens);
  for (const auto& [key, value] : changes) file.settings.set(key, value);

  ResolvedTokenizer result{
      .files = companions.older_files(),
      .chat_templates = companions.chat_templates(),
      .splits_special_tokens = companions[Companions::kConfig]["split_special_tokens"].flag(false),
      .qwen_class = qwen_class(root, tokens)};
  result.files["tokenizer.json"] =
      changes.empty() ? std::move(contents) : TokenizerFile::rewrite(contents, changes);
  result.files[Companions::kConfig] = config_to_save(root, companions, tokens).dump();
  if (!companions.json(Companions::kSpecialTokens).object()->empty())
    result.files[Companions::kSpecialTokens] = Json(token_names(tokens)).dump(2) + "\n";
  result.tokens = std::move(tokens);
  return result;
}

}  // namespace strata::data
