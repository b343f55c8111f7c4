#include "core/ops.h"
#include "models/families/families.h"

namespace strata::models {
namespace {

GatedDeltaSpec read_delta_sizes(const ConfigReader& config) {
  GatedDeltaSpec layer = {
      .key_heads = config.size("linear_num_key_heads", 16, kMaxHeads),
      .value_heads = config.size("linear_num_value_heads", 32, kMaxHeads),
      .key_size = config.size("linear_key_head_dim", 128, ops::DeltaShape::kMostSize),
      .value_size = config.size("linear_value_head_dim", 128, ops::DeltaShape::kMostSize)};
  if (layer.value_heads % layer.key_heads != 0) {
    throw config.error("linear_num_key_heads",
                       fmt::format("comes to {}, which does not divide the {} value heads.", layer.key_heads,
                                   layer.value_heads));
  }
  layer.convolution.taps = config.size("linear_conv_kernel_dim", 4, ops::Convolution::kMostTaps);
  return layer;
}

GatedDeltaSpec name_delta_layer(GatedDeltaSpec layer, const std::string& module, const Architecture& model) {
  layer.in = {{module + "in_proj_qkv", module + "in_proj_z", module + "in_proj_b", module + "in_proj_a"},
              false,
              model.deviation};
  layer.convolution.name = module + "conv1d";
  layer.convolution.deviation = model.deviation;
  layer.a_log = module + "A_log";
  layer.dt_bias = module + "dt_bias";
  layer.norm = {module + "norm", NormSpec::Kind::rms, model.last_norm.epsilon};  // the one without an offset
  layer.out = {{module + "out_proj"}, false, model.deviation};
  return layer;
}

// Layers of Gated DeltaNet, with gated attention in every fourth.
Architecture describe_hybrid(const ConfigReader& config, LlamaVariant variant, bool is_next = false) {
  variant.head_norms = true;
  variant.norm_offset = 1;
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  Architecture model = describe_llama_variant(config, variant);
  model.carried = {"mtp.*"};
  if (!is_next) model.carried.emplace_back("model.visual.*");
  if (model.blocks[0].mlp.activation != MlpSpec::Activation::silu)
    throw config.unsupported("hidden_act", "In this family it is the convolution's too, and must be silu.");

  const int64_t interval = config.size("full_attention_interval", 4);
  const auto types = read_layer_types(config, "linear_attention",
                                      [&](int64_t layer) { return (layer + 1) % interval == 0; });
  const GatedDeltaSpec delta = read_delta_sizes(config);
  const RopeSpec rope = read_rope(config, {.head_size = model.blocks[0].attention.head_size,
                                           .max_positions = model.max_positions,
                                           .may_be_partial = true,
                                           .has_grid = !is_next});
  for (size_t layer = 0; layer < model.blocks.size(); ++layer) {
    BlockSpec& block = model.blocks[layer];
    block.attention.gated = true;
    block.attention.own_rope = rope;
    if (types[layer] == kFull) continue;
    const std::string module = block.name + ".linear_attn.";
    block.gated_delta = name_delta_layer(delta, module, model);
    if (is_next) block.gated_delta->in.names = {module + "in_proj_qkvz", module + "in_proj_ba"};
  }
  return model;
}

}  // namespace

Architecture describe_qwen3_5(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
      "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
      "partial_rotary_factor": 0.25})");
  return describe_hybrid(config, {.class_name = "Qwen3_5ForCausalLM"});
}

Architecture describe_qwen3_5_moe(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
      "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
      "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8})");
  Architecture model = describe_hybrid(
      config, {.class_name = "Qwen3_5MoeForCausalLM", .mlp_width_key = "shared_expert_intermediate_size"});
  add_qwen_experts(config, {.keys = {.default_count = 256}, .may_be_dense = false, .renormalises = true},
                   model);
  return model;
}

Architecture describe_qwen3_next(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
      "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
      "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
      "num_experts_per_tok": 10})");
  Architecture model = describe_hybrid(config, {.class_name = "Qwen3NextForCausalLM"}, /*is_next=*/true);
  add_qwen_experts(
      config, {.keys = {.default_count = 512}, .renormalises = config.flag("norm_topk_prob", true)}, model);
  return model;
}

}  // namespace strata::models
