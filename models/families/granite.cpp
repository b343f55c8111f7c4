#include "models/families/families.h"

namespace strata::models {

// Llama with four multipliers.
Architecture describe_granite(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
      "num_attention_heads": 32, "max_position_embeddings": 2048})");
  LlamaVariant variant = {.class_name = "GraniteForCausalLM", .mlp_bias = config.flag("mlp_bias", false)};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  Architecture model = describe_llama_variant(config, variant);
  model.embedding_scale = config.positive("embedding_multiplier", 1);
  model.logit_scale = 1 / config.positive("logits_scaling", 1);
  for (BlockSpec& block : model.blocks) {
    block.attention.scale = config.positive("attention_multiplier", 1);
    block.residual_scale = config.positive("residual_multiplier", 1);
  }
  return model;
}

}  // namespace strata::models
