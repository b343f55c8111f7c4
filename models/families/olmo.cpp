#include <algorithm>

#include "models/families/families.h"

namespace strata::models {
namespace {

constexpr std::string_view kOlmoDefaults = R"({
    "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1})";

// Norms come after each sublayer, and those of q and k span all heads.
Architecture describe_olmo_variant(const ConfigReader& config, LlamaVariant variant) {
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.head_norms = true;
  Architecture model = describe_llama_variant(config, variant);
  for (BlockSpec& block : model.blocks) {
    block.attention.norms_span_heads = true;
    block.attention_norm = block.mlp_norm = {};
    block.after_attention_norm = norm_named(block.name + ".post_attention_layernorm", model);
    block.after_mlp_norm = norm_named(block.name + ".post_feedforward_layernorm", model);
  }
  return model;
}

}  // namespace

Architecture describe_olmo2(const ConfigReader& config) {
  return describe_olmo_variant(config.with_defaults(kOlmoDefaults), {.class_name = "Olmo2ForCausalLM"});
}

Architecture describe_olmo3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(kOlmoDefaults);
  const auto types = read_layer_types(config, kSliding, [](int64_t layer) { return (layer + 1) % 4 == 0; });
  LlamaVariant variant = {.class_name = "Olmo3ForCausalLM"};
  variant.window = [&, windows = given.with_defaults(R"({"sliding_window": 4096})")](int64_t layer) {
    return read_window(windows, types[layer]);
  };
  Architecture model = describe_olmo_variant(config, variant);

  const RopeRules rules = {model.blocks[0].attention.head_size, model.max_positions, 5e5};
  const RopeSpec full = read_layer_rope(config, kFull, "rope_theta", rules),
                 sliding = read_layer_rope(config, kSliding, "rope_theta", rules);
  if (sliding != read_layer_rope(config, kSliding, "", rules) && std::ranges::count(types, kSliding) > 0) {
    throw config.error(
        "rope_theta",
        "is not 500000, so `transformers` 4 and 5 give sliding layers different bases. State each "
        "type's in rope_parameters.full_attention and rope_parameters.sliding_attention.");
  }
  for (size_t layer = 0; layer < model.blocks.size(); ++layer)
    model.blocks[layer].attention.own_rope = types[layer] == kFull ? full : sliding;
  return model;
}

// It has OLMo 2's q and k norms, and Llama's others.
Architecture describe_olmoe(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16,
      "num_attention_heads": 16, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1,
      "num_experts_per_tok": 8})");
  if (config.find("clip_qkv") != nullptr) throw config.unsupported("clip_qkv", "It must be null.");
  LlamaVariant variant = {.class_name = "OlmoeForCausalLM", .head_norms = true};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  Architecture model = describe_llama_variant(config, variant);
  model.router_loss = config.real("router_aux_loss_coef", 0.01);
  ExpertsSpec experts =
      read_experts(config, {"num_experts", "num_local_experts", 64, "intermediate_size"}, model);
  experts.router.renormalises = config.flag("norm_topk_prob", false);
  for (BlockSpec& block : model.blocks) {
    block.attention.norms_span_heads = true;
    add_experts(experts, "gate", block);
  }
  return model;
}

}  // namespace strata::models
