#include "models/families/families.h"

namespace strata::models {

Architecture describe_mistral(const ConfigReader& config) {
  LlamaVariant variant = {
      .class_name = "MistralForCausalLM", .default_max_positions = 131072, .default_kv_heads = 8};
  variant.window = [window = read_common_window(config, 4096)](int64_t /*layer*/) { return window; };
  return describe_llama_variant(config, variant);
}

// Mistral, with queries that grow with their position.
Architecture describe_ministral3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
      "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
      "rms_norm_eps": 1e-5, "pad_token_id": 11,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                          "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})");
  LlamaVariant variant = {.class_name = "Ministral3ForCausalLM"};
  variant.window = [window = read_common_window(config)](int64_t /*layer*/) { return window; };
  Architecture model = describe_llama_variant(config, variant);
  const RopeSpec rope = read_rope(config, {.head_size = model.blocks[0].attention.head_size,
                                           .max_positions = model.max_positions,
                                           .grows_queries = true});
  for (BlockSpec& block : model.blocks) block.attention.own_rope = rope;
  return model;
}

Architecture describe_mixtral(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
      "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
      "rms_norm_eps": 1e-5, "num_experts_per_tok": 2})");
  if (config.real("router_jitter_noise", 0) > 0)
    throw config.unsupported("router_jitter_noise", "Set it to 0.");
  LlamaVariant variant = {.class_name = "MixtralForCausalLM"};
  variant.window = [window = read_common_window(config)](int64_t /*layer*/) { return window; };
  Architecture model = describe_llama_variant(config, variant);
  model.rope_theta = 1e6;
  model.router_loss = config.real("router_aux_loss_coef", 0.001);
  ExpertsSpec experts =
      read_experts(config, {"num_local_experts", "num_experts", 8, "intermediate_size"}, model);
  experts.router.renormalises = true;
  experts.files = ExpertsSpec::Files::mixtral;
  for (BlockSpec& block : model.blocks) add_experts(experts, "gate", block);
  return model;
}

}  // namespace strata::models
