#include "models/families/families.h"

namespace strata::models {

// Attention has sinks, and a window in every second layer. The experts have biases and a clamped activation.
Architecture describe_gpt_oss(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
      "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
      "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_experts_per_tok": 4,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})");
  if (config.is_null("rope_parameters") && !config.section("rope_scaling"))
    throw config.error("rope_parameters",
                       "is null. Leave it out for this family's YaRN, or give a rope_type.");
  const auto types = read_layer_types(config, kSliding, [](int64_t layer) { return layer % 2 == 1; });
  LlamaVariant variant = {.class_name = "GptOssForCausalLM", .activation_key = ""};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", true);
  variant.window = [&](int64_t layer) { return read_window(config, types[layer]); };
  Architecture model = describe_llama_variant(config, variant);
  model.router_loss = config.real("router_aux_loss_coef", 0.001);

  ExpertsSpec experts =
      read_experts(config, {"num_local_experts", "num_experts", 128, "intermediate_size"}, model);
  experts.bias = experts.router.logits.bias = true;
  experts.router.renormalises = true;  // the same as a softmax over the chosen logits
  experts.limit = config.positive("swiglu_limit", 7);
  experts.alpha = config.real("swiglu_alpha", 1.702);
  experts.files = ExpertsSpec::Files::interleaved;
  const RopeSpec rope = read_rope(config, {model.blocks[0].attention.head_size, model.max_positions, 150000});
  for (BlockSpec& block : model.blocks) {
    block.attention.own_rope = rope;
    block.attention.sinks = block.name + ".self_attn.sinks";
    add_experts(experts, "router", block);
  }
  return model;
}

}  // namespace strata::models
