#include <cmath>

#include "models/families/families.h"

namespace strata::models {

Architecture describe_gpt2(const ConfigReader& config) {
  if (config.flag("add_cross_attention", false)) {
    throw config.unsupported("add_cross_attention", "It trains decoder-only models.");
  }
  Architecture model;
  model.class_name = "GPT2LMHeadModel";
  // transformers takes the usual names too, and prefers them.
  model.width = config.size("hidden_size", config.size("n_embd", 768, kMaxWidth), kMaxWidth);
  const int64_t layers = config.size("num_hidden_layers", config.size("n_layer", 12, kMaxLayers), kMaxLayers);
  model.max_positions = config.size("max_position_embeddings", config.size("n_positions", 1024));
  model.vocabulary_size = config.size("vocab_size", 50257);
  model.optional_prefix = "transformer.";

  const int64_t heads = config.size("num_attention_heads", config.size("n_head", 12, kMaxHeads), kMaxHeads);
  const int64_t head_size = model.width / heads;
  if (model.width % (2 * heads) != 0 || head_size > kMaxHeadSize) {
    throw config.error(
        "n_head",
        fmt::format("is {}, which does not cut the width of {} into heads of an even size up to {}.", heads,
                    model.width, kMaxHeadSize));
  }
  const int64_t hidden_width = config.size("n_inner", 4 * model.width, 4 * kMaxWidth);
  const MlpSpec::Activation activation = read_activation(config, "activation_function", "gelu_new");
  const auto epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  const auto deviation = static_cast<float>(config.real("initializer_range", 0.02));
  const float residual_deviation = deviation / std::sqrt(2 * static_cast<float>(layers));
  const double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(head_size) : 1;
  const bool scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);

  model.deviation = deviation;
  model.token_embedding = "transformer.wte";
  model.position_embedding = "transformer.wpe";

  const auto norm = [&](const std::string& name) { return NormSpec{name, NormSpec::Kind::layer, epsilon}; };
  const auto linear = [](const std::string& name, float spread) {
    return LinearSpec{.names = {name}, .bias = true, .deviation = spread, .stored_transposed = true};
  };
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("transformer.h.{}", layer);
    BlockSpec block = {.name = name};
    block.attention_norm = norm(name + ".ln_1");
    block.attention = {
        .heads = heads,
        .kv_heads = heads,
        .head_size = head_size,
        .scale = static_cast<float>(scale_by_depth ? scale / static_cast<double>(layer + 1) : scale)};
    block.attention.qkv = linear(name + ".attn.c_attn", deviation);
    block.attention.out = linear(name + ".attn.c_proj", residual_deviation);
    block.mlp_norm = norm(name + ".ln_2");
    block.mlp = {hidden_width, activation, linear(name + ".mlp.c_fc", deviation),
                 linear(name + ".mlp.c_proj", residual_deviation)};
    model.blocks.push_back(std::move(block));
  }

  model.last_norm = norm("transformer.ln_f");
  model.tied = config.flag("tie_word_embeddings", true);
  return model;
}

}  // namespace strata::models
