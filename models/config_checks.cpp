#include <algorithm>
#include <span>

#include "core/text.h"
#include "models/build_model.h"

namespace strata::models {
namespace {

// Keys of real config files that have no bearing on training.
constexpr std::string_view kIdleKeys[] = {
    "_name_or_path",  "architectures",           "bos_token_id", "dtype",
    "eos_token_id",   "is_llama_config",         "n_ctx",        "pad_token_id",
    "pretraining_tp", "reorder_and_upcast_attn", "torch_dtype",  "transformers_version",
    "use_cache",      "output_router_logits"};

void mention_dropout(const ConfigReader& config, Reporter& reporter) {
  std::string keys;
  for (const char* key : {"attention_dropout", "attn_pdrop", "embd_pdrop", "embedding_dropout",
                          "hidden_dropout", "resid_pdrop", "residual_dropout"}) {
    if (config.real(key, 0) > 0) keys += fmt::format("{}{}", keys.empty() ? "" : ", ", key);
  }
  if (!keys.empty())
    reporter.notice(
        fmt::format("The model's config asks for dropout ({}), which Strata does not apply.", keys));
}

// Keys with which `transformers` builds another model, whatever the family.
void refuse_other_models(const ConfigReader& config) {
  const std::vector<std::string> read = config.asked();
  // `transformers` 5 takes a null for false.
  if (config.is_null("is_causal") || !config.flag("is_causal", true))
    throw config.unsupported("is_causal", "Each token attends only to earlier ones, so it must be true.");
  if (config.find("is_encoder_decoder") != nullptr && config.flag("is_encoder_decoder", false))
    throw config.unsupported("is_encoder_decoder", "It trains decoder-only models.");
  for (const char* key : {"per_layer_config", "pruned_heads", "configuration_files"}) {
    if (std::ranges::count(read, key) > 0) continue;  // the family has read it
    const Json* value = config.find(key);
    if (value != nullptr && value->dump() != "{}" && value->dump() != "[]")
      throw config.unsupported(key, "The top-level keys of this file must describe every layer.");
  }
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Json* value = config.find(key);
    const auto rope = value != nullptr && value->object() != nullptr ? config.section(key) : std::nullopt;
    // `transformers` takes a null for false, though yarn's default is true.
    if (rope && rope->is_null("truncate"))
      throw rope->error("truncate", "is null, but must be true or false.");
  }
  const Json* weights = config.find("transformers_weights");
  if (weights != nullptr && config.text("transformers_weights") != "model.safetensors" &&
      *weights->string() != "model.safetensors.index.json") {
    throw config.unsupported("transformers_weights",
                             "It reads model.safetensors or model.safetensors.index.json: give the file that "
                             "name, and remove the key.");
  }
}

// `transformers` 5 loads no such model. One that exists already can still be trained, for version 4.
void check_width(const ConfigReader& config, ConfigOrigin origin, const Model& model, Reporter& reporter) {
  constexpr std::string_view kStrict[] = {"llama", "gemma2", "gemma3_text"};
  if (!model.config_use.is_built_in || std::ranges::count(kStrict, model.family) == 0 ||
      model.width % model.architecture->blocks[0].attention.heads == 0)
    return;
  const std::string problem = fmt::format(
      "is not a multiple of num_attention_heads, so `transformers` 5 will not load this model. Change one of "
      "the two{}.",
      model.family == "llama" ? ", or use model_type mistral with sliding_window null" : "");
  if (origin == ConfigOrigin::job) throw config.error("hidden_size", problem);
  reporter.notice(config.error("hidden_size", problem).what());
}

void check_token_ids(const ConfigReader& config) {
  config.integer("bos_token_id", 0);
  config.integer("pad_token_id", 0);
  const Json* end = config.find("eos_token_id");
  if (end == nullptr || end->array() == nullptr) {
    config.integer("eos_token_id", 0);
  } else if (std::ranges::any_of(*end->array(), [](const Json& id) { return id.integer() == nullptr; })) {
    throw config.error("eos_token_id", "must be a whole number, or a list of them.");
  }
}

void check_unread_keys(const ConfigReader& config, std::span<const std::string_view> idle,
                       Reporter& reporter) {
  std::vector<std::string> known = config.asked();
  known.insert(known.end(), idle.begin(), idle.end());
  for (const auto& [key, value] : config.members()) {
    if (std::find(known.begin(), known.end(), key) != known.end()) {
      if (value.object() == nullptr) continue;
      if (const auto section = config.section(key)) check_unread_keys(*section, {}, reporter);
      continue;
    }
    const std::string near = nearest_word(key, known);
    if (!near.empty())
      throw config.error(quote(key), fmt::format("is no key of this model. Did you mean {}?", near));
    reporter.notice(config.error(quote(key), "has no effect on this model.").what());
  }
}

}  // namespace

void check_config(const ConfigReader& config, ConfigOrigin origin, const Model& model, Reporter& reporter) {
  if (origin != ConfigOrigin::run) refuse_other_models(config);
  check_width(config, origin, model, reporter);
  mention_dropout(config, reporter);
  if (origin != ConfigOrigin::job) return;
  check_token_ids(config);
  check_unread_keys(config, kIdleKeys, reporter);
}

}  // namespace strata::models
