#include "models/families/families.h"

namespace strata::models {

Architecture describe_qwen3_moe(const ConfigReader& config) {
  LlamaVariant variant = {.class_name = "Qwen3MoeForCausalLM",
                          .default_max_positions = 32768,
                          .default_kv_heads = 4,
                          .head_norms = true};
  Architecture model = describe_llama_variant(config, variant);
  model.router_loss = config.real("router_aux_loss_coef", 0.001);
  for (BlockSpec& block : model.blocks) {
    block.experts = {.name = block.name + ".mlp.experts",
                     .count = config.size("num_experts", 128),
                     .hidden_width = config.size("moe_intermediate_size", 768),
                     .deviation = model.deviation,
                     .router = {.logits = {{block.name + ".mlp.gate"}, false, model.deviation},
                                .chosen = config.size("num_experts_per_tok", 8),
                                .renormalises = config.flag("norm_topk_prob", false)}};
  }
  return model;
}

}  // namespace strata::models
