#pragma once

// Each family reads its keys of config.json, and names its layers as transformers does.

#include <functional>
#include <optional>
#include <span>

#include "models/architecture.h"
#include "models/config_reader.h"
#include "models/rope_config.h"

namespace strata::models {

struct BuiltInFamily {
  std::string_view model_type;
  Architecture (*describe)(const ConfigReader&);
};

std::span<const BuiltInFamily> built_in_families();

// By model_type. `others` are only named, where that is unknown.
const BuiltInFamily& find_built_in(const ConfigReader& config, std::span<const Family> others);

// By a family that a program brought.
Architecture describe_outside(const ConfigReader& config, const Family& family);

Architecture describe_deepseek_v3(const ConfigReader& config);
Architecture describe_gemma2(const ConfigReader& config);
Architecture describe_gemma3(const ConfigReader& config);
Architecture describe_gemma4(const ConfigReader& config);
Architecture describe_gemma4_unified(const ConfigReader& config);
Architecture describe_glm4_moe(const ConfigReader& config);
Architecture describe_glm4_moe_lite(const ConfigReader& config);
Architecture describe_gpt2(const ConfigReader& config);
Architecture describe_gpt_oss(const ConfigReader& config);
Architecture describe_granite(const ConfigReader& config);
Architecture describe_lfm2(const ConfigReader& config);
Architecture describe_llama(const ConfigReader& config);
Architecture describe_ministral3(const ConfigReader& config);
Architecture describe_mistral(const ConfigReader& config);
Architecture describe_mixtral(const ConfigReader& config);
Architecture describe_olmo2(const ConfigReader& config);
Architecture describe_olmo3(const ConfigReader& config);
Architecture describe_olmoe(const ConfigReader& config);
Architecture describe_phi3(const ConfigReader& config);
Architecture describe_qwen2(const ConfigReader& config);
Architecture describe_qwen2_moe(const ConfigReader& config);
Architecture describe_qwen3(const ConfigReader& config);
Architecture describe_qwen3_5(const ConfigReader& config);
Architecture describe_qwen3_5_moe(const ConfigReader& config);
Architecture describe_qwen3_moe(const ConfigReader& config);
Architecture describe_qwen3_next(const ConfigReader& config);
Architecture describe_smollm3(const ConfigReader& config);

// What all families spell alike.
MlpSpec::Activation read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback);

constexpr std::string_view kFull = "full_attention";
constexpr std::string_view kSliding = "sliding_attention";

// The type of each layer, which is kFull or `other`: from layer_types, or else as `is_full` says.
std::vector<std::string_view> read_layer_types(const ConfigReader& config, std::string_view other,
                                               const std::function<bool(int64_t layer)>& is_full);

// Of a layer of that type, from sliding_window.
int64_t read_window(const ConfigReader& config, std::string_view layer_type);

// Of all layers, in a family that has no types of layers.
int64_t read_common_window(const ConfigReader& config, std::optional<int64_t> fallback = {});

// How a family differs from Llama.
struct LlamaVariant {
  std::string class_name;
  std::optional<int64_t> default_max_positions;
  std::optional<int64_t> default_kv_heads;   // else one for each query head
  std::optional<int64_t> default_head_size;  // else width / heads
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  std::function<int64_t(int64_t layer)> window = [](int64_t /*layer*/) { return 0; };
  double norm_offset = 0;
  std::string_view activation_key = "hidden_act";  // empty: always SiLU
  std::string_view epsilon_key = "rms_norm_eps";
  std::string_view mlp_width_key = "intermediate_size";
};

Architecture describe_llama_variant(const ConfigReader& config, const LlamaVariant& variant);

// A norm like the model's last one.
inline NormSpec norm_named(std::string name, const Architecture& model) {
  NormSpec norm = model.last_norm;
  norm.name = std::move(name);
  return norm;
}

// The keys of a family's experts.
struct ExpertKeys {
  std::string_view count = "num_experts";
  std::string_view count_alias;  // which `transformers` takes for it too
  std::optional<int64_t> default_count;
  std::string_view width = "moe_intermediate_size";
  std::string_view chosen = "num_experts_per_tok";
};

// Without names, and with a softmax router that does not renormalise.
ExpertsSpec read_experts(const ConfigReader& config, const ExpertKeys& keys, const Architecture& model);

// As BLOCK.mlp.experts, with the router BLOCK.mlp.ROUTER.
void add_experts(ExpertsSpec experts, const std::string& router, BlockSpec& block);

// Makes the block's MLP the shared expert BLOCK.mlp.NAME.
void share_expert(const std::string& name, int64_t width, BlockSpec& block);

// How the experts of one of Qwen's families differ from the others'.
struct QwenExperts {
  ExpertKeys keys;
  bool has_shared = true;
  bool may_be_dense = true;  // in the layers that mlp_only_layers and decoder_sparse_step say
  bool renormalises = false;
};

void add_qwen_experts(const ConfigReader& config, const QwenExperts& variant, Architecture& model);

// What Gemma 2, 3 and 4 share.
Architecture describe_gemma_variant(const ConfigReader& config, LlamaVariant variant,
                                    const std::vector<std::string_view>& layer_types);

}  // namespace strata::models
