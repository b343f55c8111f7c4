#include "models/wrappers.h"

#include <algorithm>

#include "core/json_fields.h"
#include "core/text.h"

namespace strata::models {
namespace {

constexpr char kTextKey[] = "text_config";
constexpr char kTieKey[] = "tie_word_embeddings";

struct Wrapper {
  std::string_view model_type;
  const char* class_name;
  std::vector<std::string_view> text_types;    // the first, unless text_config names another
  bool ties = false;                           // unless one of the two configs says
  bool has_llava_files = false;                // which spell names as `transformers` 4 did in memory
  bool is_read_as_text = false;                // the text-only class reads the wrapper's names too
  std::vector<std::string_view> ignored_keys;  // of text_config, which only the text-only class obeys
};

const std::vector<Wrapper>& wrappers() {
  static const std::vector<Wrapper> table = {
      {.model_type = "gemma3",
       .class_name = "Gemma3ForConditionalGeneration",
       .text_types = {"gemma3_text"},
       .ties = true,
       .has_llava_files = true,
       .ignored_keys = {"final_logit_softcapping"}},
      {.model_type = "gemma4",
       .class_name = "Gemma4ForConditionalGeneration",
       .text_types = {"gemma4_text"},
       .ties = true},
      {.model_type = "gemma4_unified",
       .class_name = "Gemma4UnifiedForConditionalGeneration",
       .text_types = {"gemma4_unified_text"},
       .ties = true},
      {.model_type = "mistral3",
       .class_name = "Mistral3ForConditionalGeneration",
       .text_types = {"mistral", "ministral3"},
       .has_llava_files = true},
      {.model_type = "qwen3_5",
       .class_name = "Qwen3_5ForConditionalGeneration",
       .text_types = {"qwen3_5_text"},
       .is_read_as_text = true},
      {.model_type = "qwen3_5_moe",
       .class_name = "Qwen3_5MoeForConditionalGeneration",
       .text_types = {"qwen3_5_moe_text"},
       .is_read_as_text = true},
  };
  return table;
}

const Wrapper* find_wrapper(std::string_view model_type) {
  const auto found = std::ranges::find(wrappers(), model_type, &Wrapper::model_type);
  return found == wrappers().end() ? nullptr : &*found;
}

// `transformers` 4 left out of a nested config each key that had its default, even those that `mistral`
// demands of any other config.
void add_default_sizes(std::string_view text_type, Json& text) {
  constexpr std::pair<const char*, int64_t> kMistral[] = {{"vocab_size", 32000},
                                                          {"hidden_size", 4096},
                                                          {"intermediate_size", 14336},
                                                          {"num_hidden_layers", 32},
                                                          {"num_attention_heads", 32}};
  for (const auto& [key, size] : kMistral) {
    if (text_type == "mistral" && text.find(key) == nullptr) text.set(key, size);
  }
}

// The wrapper's key decides. Where it is absent, `transformers` 4 goes by the text model's, and version 5 by
// whether the files hold a head of its own, which comes to the same.
bool ties_head(const ConfigReader& config, const ConfigReader& text, const Wrapper& wrapper) {
  for (const ConfigReader* each : {&config, &text}) {
    if (each->is_null(kTieKey)) return false;
    if (each->find(kTieKey) != nullptr) return each->flag(kTieKey, false);
  }
  return wrapper.ties;
}

}  // namespace

std::vector<std::string_view> wrapper_types() {
  std::vector<std::string_view> types;
  for (const Wrapper& wrapper : wrappers()) types.push_back(wrapper.model_type);
  return types;
}

std::optional<Json> text_config_of(const ConfigReader& config, std::span<const Family> others) {
  const std::string outer_type = config.text("model_type");
  const Wrapper* wrapper = find_wrapper(outer_type);
  const bool is_family =
      wrapper == nullptr || std::ranges::count(others, outer_type, &Family::model_type) > 0;
  if (is_family && config.find(kTextKey) == nullptr) return std::nullopt;
  if (wrapper == nullptr) {
    throw config.unsupported("model_type", fmt::format("Of the models with a {}, it has {}.", kTextKey,
                                                       list_of(wrapper_types(), "and")));
  }
  const std::optional<ConfigReader> section = config.section(kTextKey);
  if (!section) {
    throw config.error(kTextKey,
                       fmt::format("is missing or empty. For a text model alone, use model_type {}.",
                                   list_of(wrapper->text_types)));
  }
  const std::string type = section->text("model_type", std::string(wrapper->text_types.front()));
  if (std::ranges::count(wrapper->text_types, type) == 0) {
    throw section->unsupported("model_type", fmt::format("Inside {}, it has {}.", wrapper->model_type,
                                                         list_of(wrapper->text_types, "and")));
  }
  Json text = without(section->members(), wrapper->ignored_keys);
  text.set("model_type", type);
  text.set(kTieKey, ties_head(config, *section, *wrapper));
  add_default_sizes(type, text);
  return text;
}

// The padding id is not among them: only the text model's decides which row is not trained.
std::optional<Json> standalone_text_config(const ConfigReader& config, std::span<const Family> others) {
  std::optional<Json> text = text_config_of(config, others);
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (text && config.find(key) != nullptr) text->set(key, *config.find(key));
  }
  return text;
}

Json with_text_config(const Json& wrapper, const Json& text) {
  Json config = wrapper;
  config.set("architectures", Json::Array{find_wrapper(text_at(wrapper, "model_type"))->class_name});
  config.set(kTextKey, text);
  config.set(kTieKey, member_at(text, kTieKey));
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype"}) {
    if (member_at(config, key).is_null() && !member_at(text, key).is_null()) config.set(key, *text.find(key));
  }
  return config;
}

FileNaming file_naming(const ConfigReader& config, const Architecture& architecture) {
  const std::string model_type = config.text("model_type");
  const Spelling in_memory = {.body = "model.language_model."};
  const Spelling llava = {.body = "language_model.model.", .head = "language_model.lm_head"};
  FileNaming naming = {.carried = architecture.carried};
  for (const BlockSpec& block : architecture.blocks) {
    if (block.experts) naming.experts = block.experts->files;
  }
  if (config.find(kTextKey) != nullptr) {
    const Wrapper& wrapper = *find_wrapper(model_type);
    naming.wrapper_class = wrapper.class_name;
    naming.spellings = wrapper.has_llava_files ? std::vector{llava, in_memory} : std::vector{in_memory};
    return naming;
  }
  naming.optional_prefix = architecture.optional_prefix;
  for (const Wrapper& wrapper : wrappers()) {
    if (wrapper.is_read_as_text && wrapper.text_types.front() == model_type) naming.spellings = {in_memory};
  }
  return naming;
}

}  // namespace strata::models
