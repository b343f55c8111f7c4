#include <algorithm>

#include "models/families/families.h"

namespace strata::models {
namespace {

std::vector<bool> read_sparse_layers(const ConfigReader& config, int64_t layers) {
  const int64_t step = config.size("decoder_sparse_step", 1);
  std::vector<bool> is_sparse(layers);
  for (int64_t layer = step - 1; layer < layers; layer += step) is_sparse[layer] = true;
  const Json* dense = config.find("mlp_only_layers");
  if (dense == nullptr) return is_sparse;
  const auto is_number = [](const Json& entry) { return entry.integer() != nullptr; };
  if (dense->array() == nullptr || !std::ranges::all_of(*dense->array(), is_number))
    throw config.error("mlp_only_layers", "must be a list of the numbers of layers.");
  for (const Json& entry : *dense->array()) {
    if (*entry.integer() >= 0 && *entry.integer() < layers) is_sparse[*entry.integer()] = false;
  }
  return is_sparse;
}

}  // namespace

void add_qwen_experts(const ConfigReader& config, const QwenExperts& variant, Architecture& model) {
  const int64_t layers = std::ssize(model.blocks);
  const std::vector<bool> is_sparse =
      variant.may_be_dense ? read_sparse_layers(config, layers) : std::vector(layers, true);
  const int64_t shared_width =
      variant.has_shared ? config.size("shared_expert_intermediate_size", {}, 4 * kMaxWidth) : 0;
  ExpertsSpec experts = read_experts(config, variant.keys, model);
  experts.router.renormalises = variant.renormalises;
  model.router_loss = config.real("router_aux_loss_coef", 0.001);
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (!is_sparse[layer]) continue;
    BlockSpec& block = model.blocks[layer];
    if (variant.has_shared) experts.shared_gate = block.name + ".mlp.shared_expert_gate";
    add_experts(experts, "gate", block);
    if (variant.has_shared) share_expert("shared_expert", shared_width, block);
  }
}

// Unlike Qwen2, it has its windows in every second one of the first layers.
Architecture describe_qwen2_moe(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
      "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 32768,
      "sliding_window": 4096, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
      "num_experts_per_tok": 4})");
  const bool slides = config.flag("use_sliding_window", false);
  const int64_t first_full = config.integer("max_window_layers", 28);
  const auto types = read_layer_types(
      config, kSliding, [&](int64_t layer) { return !slides || layer % 2 == 1 || layer >= first_full; });
  if (!slides && std::ranges::count(types, kSliding) > 0)
    throw config.error("layer_types", "has sliding_attention, which needs use_sliding_window.");

  LlamaVariant variant = {.class_name = "Qwen2MoeForCausalLM", .qkv_bias = config.flag("qkv_bias", true)};
  variant.window = [&](int64_t layer) { return read_window(config, types[layer]); };
  Architecture model = describe_llama_variant(config, variant);
  add_qwen_experts(
      config, {.keys = {.default_count = 60}, .renormalises = config.flag("norm_topk_prob", false)}, model);
  return model;
}

// Unlike Qwen3, it has one window for all layers.
Architecture describe_qwen3_moe(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
      "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
      "moe_intermediate_size": 768, "num_experts_per_tok": 8})");
  const int64_t window = config.flag("use_sliding_window", false) ? read_common_window(config, 4096) : 0;
  LlamaVariant variant = {.class_name = "Qwen3MoeForCausalLM", .head_norms = true};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.window = [&](int64_t /*layer*/) { return window; };
  Architecture model = describe_llama_variant(config, variant);
  add_qwen_experts(config,
                   {.keys = {.count_alias = "num_local_experts", .default_count = 128},
                    .has_shared = false,
                    .renormalises = config.flag("norm_topk_prob", false)},
                   model);
  return model;
}

}  // namespace strata::models
