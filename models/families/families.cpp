#include "models/families/families.h"

#include "core/text.h"
#include "models/wrappers.h"

namespace strata::models {
namespace {

constexpr BuiltInFamily kFamilies[] = {
    {"gpt2", describe_gpt2},
    {"llama", describe_llama},
    {"mistral", describe_mistral},
    {"qwen2", describe_qwen2},
    {"qwen3", describe_qwen3},
    {"qwen3_5_text", describe_qwen3_5},
    {"gemma2", describe_gemma2},
    {"gemma3_text", describe_gemma3},
    {"gemma4_text", describe_gemma4},
    {"gemma4_unified_text", describe_gemma4_unified},
    {"ministral3", describe_ministral3},
    {"phi3", describe_phi3},
    {"lfm2", describe_lfm2},
    {"olmo2", describe_olmo2},
    {"olmo3", describe_olmo3},
    {"granite", describe_granite},
    {"smollm3", describe_smollm3},
    {"qwen2_moe", describe_qwen2_moe},
    {"qwen3_moe", describe_qwen3_moe},
    {"qwen3_next", describe_qwen3_next},
    {"qwen3_5_moe_text", describe_qwen3_5_moe},
    {"mixtral", describe_mixtral},
    {"olmoe", describe_olmoe},
    {"gpt_oss", describe_gpt_oss},
    {"deepseek_v3", describe_deepseek_v3},
    {"glm4_moe", describe_glm4_moe},
    {"glm4_moe_lite", describe_glm4_moe_lite},
};

}  // namespace

std::span<const BuiltInFamily> built_in_families() {
  return kFamilies;
}

const BuiltInFamily& find_built_in(const ConfigReader& config, std::span<const Family> others) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : others) known.push_back(family.model_type);
  for (const BuiltInFamily& family : kFamilies) {
    if (family.model_type == type) return family;
    known.push_back(family.model_type);
  }
  std::ranges::copy(wrapper_types(), std::back_inserter(known));
  throw config.unsupported("model_type", fmt::format("It has {}.", list_of(known, "and")));
}

MlpSpec::Activation read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return MlpSpec::Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return MlpSpec::Activation::gelu_tanh;
  throw config.unsupported(key, "It has silu, swish, gelu_new, gelu_fast and gelu_pytorch_tanh.");
}

std::vector<std::string_view> read_layer_types(const ConfigReader& config, std::string_view other,
                                               const std::function<bool(int64_t layer)>& is_full) {
  const int64_t layers = config.size("num_hidden_layers", {}, kMaxLayers);
  std::vector<std::string_view> types;
  const Json* listed = config.find("layer_types");
  if (listed == nullptr) {
    for (int64_t layer = 0; layer < layers; ++layer) types.push_back(is_full(layer) ? kFull : other);
    return types;
  }
  if (listed->array() == nullptr || std::ssize(*listed->array()) != layers)
    throw config.error("layer_types", fmt::format("must list a type for each of the {} layers.", layers));
  for (const Json& entry : *listed->array()) {
    const std::string type = entry.string() != nullptr ? *entry.string() : entry.dump();
    if (type != kFull && type != other) {
      throw config.error(
          "layer_types",
          fmt::format("has {}, which Strata does not implement. In this family it has {} and {}.",
                      quote(type), kFull, other));
    }
    types.push_back(type == kFull ? kFull : other);
  }
  return types;
}

int64_t read_window(const ConfigReader& config, std::string_view layer_type) {
  if (config.is_null("sliding_window") && layer_type == kSliding)
    throw config.error("sliding_window", "is null, but some layers have sliding_attention.");
  return layer_type == kSliding ? config.size("sliding_window") : 0;
}

int64_t read_common_window(const ConfigReader& config, std::optional<int64_t> fallback) {
  if (config.find("layer_types") != nullptr)
    throw config.unsupported("layer_types", "Every layer of this family has the same window.");
  const bool has_none =
      config.is_null("sliding_window") || (!fallback && config.find("sliding_window") == nullptr);
  return has_none ? 0 : config.size("sliding_window", fallback);
}

}  // namespace strata::models
