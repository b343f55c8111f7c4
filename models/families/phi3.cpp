#include "models/families/families.h"

namespace strata::models {

// Llama with one matrix for q, k and v, and one for the gate and up.
Architecture describe_phi3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
      "num_attention_heads": 32, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
      "rms_norm_eps": 1e-5, "pad_token_id": 32000})");
  LlamaVariant variant = {.class_name = "Phi3ForCausalLM"};
  variant.window = [window = read_common_window(config)](int64_t /*layer*/) { return window; };
  Architecture model = describe_llama_variant(config, variant);
  config.size("original_max_position_embeddings", {}, kMaxPositions);
  const RopeSpec rope = read_rope(config, {.head_size = model.blocks[0].attention.head_size,
                                           .max_positions = model.max_positions,
                                           .may_be_partial = true,
                                           .is_long = true});
  for (BlockSpec& block : model.blocks) {
    block.attention.own_rope = rope;
    block.attention.qkv.names = {block.name + ".self_attn.qkv_proj"};
    block.mlp.up.names = {block.name + ".mlp.gate_up_proj"};
    block.mlp.up_holds_gate = true;
  }
  return model;
}

}  // namespace strata::models
