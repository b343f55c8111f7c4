#include "models/build_model.h"

#include <algorithm>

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
constexpr std::string_view kIdleKeys[] = {"_name_or_path", "bos_token_id",         "dtype",
                                          "eos_token_id",  "is_llama_config",      "n_ctx",
                                          "pad_token_id",  "pretraining_tp",       "reorder_and_upcast_attn",
                                          "torch_dtype",   "transformers_version", "use_cache"};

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

void check_unread_keys(const Json& json, const ConfigReader& config, Reporter& reporter) {
  std::vector<std::string> known = config.asked();
  known.insert(known.end(), std::begin(kIdleKeys), std::end(kIdleKeys));
  known.emplace_back("architectures");
  for (const auto& [key, value] : *json.object()) {
    if (std::find(known.begin(), known.end(), key) != known.end()) continue;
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
  mention_dropout(reader, reporter);
  if (origin == ConfigOrigin::job) check_unread_keys(config, reader, reporter);

  model.family = family.model_type;
  model.config = config;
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
