#include "models/build_model.h"

#include <algorithm>
#include <span>

#include "core/text.h"
#include "models/families/families.h"

namespace strata {
namespace {

constexpr int64_t kMaxParameters = int64_t{1} << 44;  // keeps every byte count far inside 64 bits

struct Family {
  std::string_view model_type;
  Model (*build)(const ConfigReader&, const TensorShare&);
};

constexpr Family kFamilies[] = {{"gpt2", build_gpt2},
                                {"llama", build_llama},
                                {"mistral", build_mistral},
                                {"qwen2", build_qwen2},
                                {"qwen3", build_qwen3}};

// Keys of real config files that have no bearing on training.
constexpr std::string_view kIdleKeys[] = {
    "_name_or_path",  "architectures",           "bos_token_id", "dtype",
    "eos_token_id",   "is_llama_config",         "n_ctx",        "pad_token_id",
    "pretraining_tp", "reorder_and_upcast_attn", "torch_dtype",  "transformers_version",
    "use_cache"};

const Family& find_family(const ConfigReader& config) {
  if (config.find("quantization_config") != nullptr) {
    throw config.error("quantization_config",
                       "is set, and Strata does not implement quantized models. Use the model's fp32, fp16 "
                       "or bf16 release.");
  }
  if (config.find("text_config") != nullptr) {
    throw config.error("text_config", "is set, and Strata does not implement multimodal models.");
  }
  const std::string type = config.text("model_type");
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
  }
  throw config.unsupported("model_type", "It has gpt2, llama, mistral, qwen2 and qwen3.");
}

void mention_dropout(const ConfigReader& config, Reporter& reporter) {
  std::string keys;
  for (const char* key : {"attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (config.real(key, 0) > 0) keys += fmt::format("{}{}", keys.empty() ? "" : ", ", key);
  }
  if (!keys.empty())
    reporter.notice(
        fmt::format("The model's config asks for dropout ({}), which Strata does not apply.", keys));
}

// What Strata can train and `transformers` 5 refuses to load.
void mention_unloadable(const ConfigReader& config, const Model& model, Reporter& reporter) {
  const auto mention = [&](std::string_view key, std::string_view problem) {
    reporter.notice(
        config.error(key, fmt::format("{}, so `transformers` 5 will not load this model.", problem)).what());
  };
  if (!model.rope) return;
  const int64_t padding = config.integer("pad_token_id", 0);
  if (padding >= model.vocabulary_size || padding < -model.vocabulary_size)
    mention("pad_token_id", "is outside the vocabulary");
  if (model.family != "llama") return;
  if (model.width % config.size("num_attention_heads") != 0)
    mention("hidden_size", "is not a multiple of num_attention_heads");
  if (config.find("initializer_range") != nullptr && config.real("initializer_range") > 1)
    mention("initializer_range", "is above 1");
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

ops::ActivationKind read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return ops::ActivationKind::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return ops::ActivationKind::gelu_tanh;
  throw config.unsupported(key, "It has silu, swish, gelu_new, gelu_fast and gelu_pytorch_tanh.");
}

Model build_model(const Json& config, const std::string& source, ConfigOrigin origin, Reporter& reporter) {
  const ConfigReader reader(config, source);
  const Family& family = find_family(reader);
  Model model = family.build(reader, {});
  if (model.parameter_count() > kMaxParameters) {
    throw InputError("{}: the model has {} parameters, and the limit is {}.", source,
                     format_count(model.parameter_count()), format_count(kMaxParameters));
  }
  model.family = family.model_type;
  mention_dropout(reader, reporter);
  mention_unloadable(reader, model, reporter);
  if (origin == ConfigOrigin::job) {
    check_token_ids(reader);
    check_unread_keys(reader, kIdleKeys, reporter);
  }

  model.config = reader.as_read();
  model.config.set("architectures", Json::Array{model.class_name});
  return model;
}

Model split_model(const Model& whole, const TensorShare& share) {
  const ConfigReader reader(whole.config, whole.family);
  Model model = find_family(reader).build(reader, share);
  model.family = whole.family;
  model.config = whole.config;
  return model;
}

}  // namespace strata
