#include <algorithm>

#include "core/ops.h"
#include "models/families/families.h"

namespace strata::models {
namespace {

int64_t read_lfm2_width(const ConfigReader& config) {
  int64_t width = config.size("block_ff_dim", config.size("intermediate_size"), 4 * kMaxWidth);
  const int64_t multiple = config.size("block_multiple_of", 256);
  const bool is_rounded = !config.is_null("block_ffn_dim_multiplier");
  const double multiplier = is_rounded ? config.positive("block_ffn_dim_multiplier", 1) : 1;
  if (!config.flag("block_auto_adjust_ff_dim", true)) return width;
  width = 2 * width / 3;
  const double scaled = std::min(multiplier * static_cast<double>(width), 1e15);
  return is_rounded ? round_up(static_cast<int64_t>(scaled), multiple) : width;
}

std::vector<std::string_view> read_lfm2_types(const ConfigReader& config) {
  const Json* listed = config.find("full_attn_idxs");
  if (listed != nullptr &&
      (listed->array() == nullptr || std::ranges::count(*listed->array(), nullptr, &Json::integer) > 0))
    throw config.error("full_attn_idxs", "must be a list of whole numbers.");
  return read_layer_types(config, "conv", [&](int64_t layer) {
    return listed == nullptr || std::ranges::any_of(*listed->array(), [&](const Json& entry) {
             return *entry.integer() == layer;
           });
  });
}

}  // namespace

// Gated short convolutions, with attention in some layers.
Architecture describe_lfm2(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
      "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
      "tie_word_embeddings": true, "pad_token_id": 0})");
  Architecture model = describe_llama_variant(
      config, {.class_name = "Lfm2ForCausalLM", .activation_key = "", .epsilon_key = "norm_eps"});
  model.rope_theta = 1e6;
  model.tied = config.flag("tie_embedding", model.tied);
  model.last_norm.name = "model.embedding_norm";

  const std::vector<std::string_view> types = read_lfm2_types(config);
  const int64_t hidden_width = read_lfm2_width(config),
                taps = config.size("conv_L_cache", 3, ops::Convolution::kMostTaps);
  const bool bias = config.flag("conv_bias", false);
  for (size_t layer = 0; layer < model.blocks.size(); ++layer) {
    BlockSpec& block = model.blocks[layer];
    const std::string& name = block.name;
    block.attention_norm.name = name + ".operator_norm";
    block.attention.out.names = {name + ".self_attn.out_proj"};
    block.attention.q_norm = norm_named(name + ".self_attn.q_layernorm", model);
    block.attention.k_norm = norm_named(name + ".self_attn.k_layernorm", model);
    block.mlp_norm.name = name + ".ffn_norm";
    block.mlp.hidden_width = hidden_width;
    block.mlp.up.names = {name + ".feed_forward.w1", name + ".feed_forward.w3"};
    block.mlp.down.names = {name + ".feed_forward.w2"};
    if (types[layer] == kFull) continue;
    block.short_convolution = {{{name + ".conv.in_proj"}, bias, model.deviation},
                               {name + ".conv.conv", taps, bias, model.deviation},
                               {{name + ".conv.out_proj"}, bias, model.deviation}};
  }
  return model;
}

}  // namespace strata::models
