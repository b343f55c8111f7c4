#include <cmath>

#include "models/families/families.h"

namespace strata::models {
namespace {

// Null is none.
double read_cap(const ConfigReader& config, std::string_view key) {
  return config.find(key) != nullptr ? config.positive(key) : 0;
}

void scale_queries(const ConfigReader& config, Architecture& model) {
  if (config.flag("use_bidirectional_attention", false))
    throw config.unsupported("use_bidirectional_attention", "Each token attends only to earlier ones.");
  const double scale = 1 / std::sqrt(config.size("query_pre_attn_scalar", 256));
  for (BlockSpec& block : model.blocks) block.attention.scale = scale;
}

}  // namespace

Architecture describe_gemma_variant(const ConfigReader& config, LlamaVariant variant,
                                    const std::vector<std::string_view>& layer_types) {
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.window = [&](int64_t layer) { return read_window(config, layer_types[layer]); };
  variant.activation_key = "hidden_activation";
  Architecture model = describe_llama_variant(config, variant);
  model.embedding_scale = std::sqrt(model.width);
  model.logit_cap = read_cap(config, "final_logit_softcapping");
  for (BlockSpec& block : model.blocks) {
    block.after_attention_norm = norm_named(block.name + ".post_attention_layernorm", model);
    block.mlp_norm = norm_named(block.name + ".pre_feedforward_layernorm", model);
    block.after_mlp_norm = norm_named(block.name + ".post_feedforward_layernorm", model);
  }
  return model;
}

Architecture describe_gemma2(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "pad_token_id": 0,
      "sliding_window": 4096, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})");
  const auto types = read_layer_types(config, kSliding, [](int64_t layer) { return layer % 2 == 1; });
  Architecture model =
      describe_gemma_variant(config, {.class_name = "Gemma2ForCausalLM", .norm_offset = 1}, types);
  scale_queries(config, model);
  for (BlockSpec& block : model.blocks) block.attention.cap = read_cap(config, "attn_logit_softcapping");
  return model;
}

Architecture describe_gemma3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "pad_token_id": 0,
      "sliding_window": 4096})");
  if (config.find("attn_logit_softcapping") != nullptr)
    throw config.unsupported("attn_logit_softcapping",
                             "`transformers` ignores it in this family: make it null.");
  config.find("_sliding_window_pattern");  // `transformers` saves it, and does not read it
  const int64_t interval = config.size("sliding_window_pattern", 6);
  const auto types =
      read_layer_types(config, kSliding, [&](int64_t layer) { return (layer + 1) % interval == 0; });
  Architecture model = describe_gemma_variant(
      config, {.class_name = "Gemma3ForCausalLM", .head_norms = true, .norm_offset = 1}, types);
  scale_queries(config, model);

  const int64_t head_size = model.blocks[0].attention.head_size;
  const RopeSpec full = read_layer_rope(config, kFull, "rope_theta", {head_size, model.max_positions, 1e6});
  const RopeSpec sliding =
      read_layer_rope(config, kSliding, "rope_local_base_freq", {head_size, model.max_positions, 1e4});
  for (size_t layer = 0; layer < model.blocks.size(); ++layer)
    model.blocks[layer].attention.own_rope = types[layer] == kFull ? full : sliding;
  return model;
}

}  // namespace strata::models
