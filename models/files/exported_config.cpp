#include "models/files/exported_config.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/json_fields.h"

namespace strata::models {
namespace {

// The keys of generation_config.json that hold token ids.
constexpr std::string_view kTokenIdKeys[] = {
    "bad_words_ids",       "begin_suppress_tokens", "bos_token_id",        "decoder_start_token_id",
    "eos_token_id",        "force_words_ids",       "forced_bos_token_id", "forced_decoder_ids",
    "forced_eos_token_id", "pad_token_id",          "sequence_bias",       "suppress_tokens"};

// What `transformers` takes from config.json for a model that has no generation_config.json.
constexpr const char* kSamplingKeys[] = {
    "do_sample", "length_penalty",     "max_length",  "min_length", "no_repeat_ngram_size",
    "num_beams", "repetition_penalty", "temperature", "top_k",      "top_p"};

void copy_if_set(const Json& from, std::string_view key, Json& to) {
  if (const Json* value = from.find(key); value != nullptr && !value->is_null()) to.set(key, *value);
}

// The members that are not null, of the section that read_rope goes by.
Json rope_section(const Json& config) {
  Json section = Json::Object{};
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Json& given = member_at(config, key);
    if (given.object() == nullptr || given.object()->empty()) continue;
    for (const auto& member : *given.object()) copy_if_set(given, member.first, section);
    break;
  }
  return section;
}

// Version 4 ignores rope_parameters and fills in no defaults. Version 5 reads both spellings, so the older
// one serves both, with every value stated.
void spell_rope(Json& config, int64_t max_positions) {
  Json scaling = rope_section(config);
  copy_if_set(scaling, "rope_theta", config);
  scaling = without(scaling, {"rope_theta", "partial_rotary_factor"});
  const std::string type(text_at(scaling, "rope_type", text_at(scaling, "type", "default")));
  scaling.set("rope_type", type);
  if (scaling.find("type") != nullptr) scaling.set("type", type);  // version 4 prefers it
  if (type == "llama3" || type == "yarn") {
    const auto positions = static_cast<double>(max_positions);
    constexpr std::string_view kContext = "original_max_position_embeddings";
    const double context = number_at(config, kContext, number_at(scaling, kContext, positions));
    scaling.set(kContext, static_cast<int64_t>(context));
    scaling.set("factor", number_at(scaling, "factor", positions / context));
  }
  if (type != "default" || config.find("rope_scaling") != nullptr)
    config.set("rope_scaling", type == "default" ? Json() : scaling);
  config = without(config, {"rope_parameters"});
}

bool is_padding_outside(const Json& config) {
  const Json& text = config.find("text_config") != nullptr ? *config.find("text_config") : config;
  const double padding = number_at(config, "pad_token_id", 0),
               vocabulary = number_at(text, "vocab_size", INFINITY);
  return padding >= vocabulary || padding < -vocabulary;
}

// Keys that had no part in training, but with which `transformers` would refuse the model or run another.
std::vector<std::string_view> harmful_keys(const Json& config, const ConfigUse& use) {
  std::vector<std::string_view> keys = {"auto_map"};  // names Python files that the export does not have
  for (const char* key :
       {// The generation cache obeys these in every family, and would forget tokens.
        "attention_chunk_size", "kv_sharing_modes", "num_kv_shared_layers", "sliding_window", "layer_types",
        // Version 0.1 trained as if these were absent.
        "is_encoder_decoder", "per_layer_config", "pruned_heads", "configuration_files"}) {
    if (!use.keys.contains(key)) keys.emplace_back(key);
  }
  if (const Json* causal = config.find("is_causal"); causal != nullptr && causal->dump() != "true")
    keys.emplace_back("is_causal");
  if (member_at(config, "layer_types").is_null())
    keys.emplace_back("layer_types");  // a null turns mistral into ministral
  if (use.keys.contains("pad_token_id") && is_padding_outside(config)) keys.emplace_back("pad_token_id");
  if (text_at(config, "model_type") == "llama" && number_at(config, "initializer_range", 0) > 1)
    keys.emplace_back("initializer_range");
  return keys;
}

// As in `transformers`, a file that cannot be read counts as none.
Json read_generation_config(const std::filesystem::path& folder, const Json& config) {
  try {
    Json stored = Json::read(folder / "generation_config.json");
    if (stored.object() != nullptr) return stored;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  Json implied = Json::Object{};
  for (const char* key : kSamplingKeys) copy_if_set(config, key, implied);
  return implied;
}

void add_end_tokens(const Json& object, Json::Array& ids) {
  const Json& stated = member_at(object, "eos_token_id");
  for (const Json& id : stated.array() != nullptr ? *stated.array() : Json::Array{stated}) {
    const auto is_same = [&](const Json& other) { return *other.integer() == *id.integer(); };
    if (id.integer() != nullptr && std::ranges::none_of(ids, is_same)) ids.push_back(id);
  }
}

}  // namespace

Json exported_config(const Json& config, const ConfigUse& use, DType dtype) {
  Json exported = without(config, {"transformers_weights"});  // the export may be sharded otherwise
  // Version 5 reads dtype, and most releases of 4 only torch_dtype.
  const char* name = dtype == DType::f32 ? "float32" : dtype == DType::bf16 ? "bfloat16" : "float16";
  for (const char* key : {"torch_dtype", "dtype"}) exported.set(key, name);

  if (Json text = member_at(config, "text_config"); text.object() != nullptr) {
    for (const char* key : {"bos_token_id", "eos_token_id"}) copy_if_set(config, key, text);
    exported.set("text_config", exported_config(text, use, dtype));
    return without(exported, {"auto_map"});
  }

  if (use.is_built_in) exported = without(exported, harmful_keys(config, use));
  if (use.defaults_padding && exported.find("pad_token_id") == nullptr) exported.set("pad_token_id", Json());
  if (use.has_plain_rope) spell_rope(exported, use.max_positions);
  return exported;
}

Json exported_generation_config(const Json& config, const std::filesystem::path& source_folder,
                                bool keeps_token_ids) {
  Json generation = read_generation_config(source_folder, config);
  if (!keeps_token_ids) generation = without(generation, {std::begin(kTokenIdKeys), std::end(kTokenIdKeys)});
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    const bool is_no_token = key == std::string_view("pad_token_id") && is_padding_outside(config);
    if (generation.find(key) == nullptr && !is_no_token) copy_if_set(config, key, generation);
  }
  Json::Array ends;
  add_end_tokens(config, ends);
  add_end_tokens(generation, ends);
  if (!ends.empty()) generation.set("eos_token_id", ends.size() == 1 ? ends.front() : Json(ends));
  return generation;
}

}  // namespace strata::models
