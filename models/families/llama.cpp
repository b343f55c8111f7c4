#include "models/families/families.h"

namespace strata::models {
namespace {

AttentionSpec read_heads(const ConfigReader& config, const LlamaVariant& variant, int64_t width) {
  AttentionSpec shape;
  shape.heads = config.size("num_attention_heads", {}, kMaxHeads);
  const bool one_each = config.is_null("num_key_value_heads");
  shape.kv_heads = config.size("num_key_value_heads",
                               one_each ? shape.heads : variant.default_kv_heads.value_or(shape.heads));
  if (shape.heads % shape.kv_heads != 0) {
    const bool is_given = config.find("num_key_value_heads") != nullptr;
    throw config.error(
        "num_key_value_heads",
        fmt::format("{} {}, which does not divide the {} attention heads.",
                    is_given ? "is" : "is missing and defaults to", shape.kv_heads, shape.heads));
  }
  shape.head_size =
      config.size("head_dim", variant.default_head_size.value_or(width / shape.heads), kMaxHeadSize);
  if (shape.head_size % 2 != 0) {
    throw config.error("head_dim",
                       fmt::format("comes to {}, but RoPE needs an even head size.", shape.head_size));
  }
  return shape;
}

// A negative id counts from the end, as in PyTorch.
std::optional<int64_t> read_padding_id(const ConfigReader& config, int64_t vocabulary_size) {
  const int64_t id = config.integer("pad_token_id", vocabulary_size);
  if (id >= vocabulary_size || id < -vocabulary_size) return {};
  return id < 0 ? id + vocabulary_size : id;
}

}  // namespace

Architecture describe_llama_variant(const ConfigReader& config, const LlamaVariant& variant) {
  Architecture model;
  model.class_name = variant.class_name;
  model.width = config.size("hidden_size", {}, kMaxWidth);
  const int64_t layers = config.size("num_hidden_layers", {}, kMaxLayers);
  model.max_positions = config.size("max_position_embeddings", variant.default_max_positions, kMaxPositions);
  model.vocabulary_size = config.size("vocab_size");
  model.optional_prefix = "model.";

  const AttentionSpec heads = read_heads(config, variant, model.width);
  const int64_t hidden_width = config.size(variant.mlp_width_key, {}, 4 * kMaxWidth);
  const MlpSpec::Activation activation = variant.activation_key.empty()
                                             ? MlpSpec::Activation::silu
                                             : read_activation(config, variant.activation_key, "silu");
  const auto epsilon = static_cast<float>(config.positive(variant.epsilon_key, 1e-6));
  const auto deviation = static_cast<float>(config.real("initializer_range", 0.02));

  model.deviation = deviation;
  model.token_embedding = "model.embed_tokens";
  model.padding_id = read_padding_id(config, model.vocabulary_size);

  const auto norm = [&](const std::string& name) {
    return NormSpec{name, NormSpec::Kind::rms, epsilon, variant.norm_offset};
  };
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    const std::string attention = name + ".self_attn.";
    const std::string mlp = name + ".mlp.";
    BlockSpec block = {.name = name};
    block.attention_norm = norm(name + ".input_layernorm");
    block.attention = heads;
    block.attention.window = variant.window(layer);
    block.attention.qkv = {
        {attention + "q_proj", attention + "k_proj", attention + "v_proj"}, variant.qkv_bias, deviation};
    block.attention.out = {{attention + "o_proj"}, variant.out_bias, deviation};
    block.attention.rope = true;
    if (variant.head_norms) {
      block.attention.q_norm = norm(attention + "q_norm");
      block.attention.k_norm = norm(attention + "k_norm");
    }
    block.mlp_norm = norm(name + ".post_attention_layernorm");
    block.mlp.hidden_width = hidden_width;
    block.mlp.activation = activation;
    block.mlp.up = {{mlp + "gate_proj", mlp + "up_proj"}, variant.mlp_bias, deviation};
    block.mlp.down = {{mlp + "down_proj"}, variant.mlp_bias, deviation};
    model.blocks.push_back(std::move(block));
  }

  model.last_norm = norm("model.norm");
  model.tied = config.flag("tie_word_embeddings", false);
  return model;
}

Architecture describe_llama(const ConfigReader& config) {
  LlamaVariant variant = {.class_name = "LlamaForCausalLM", .default_max_positions = 2048};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.mlp_bias = config.flag("mlp_bias", false);
  return describe_llama_variant(config, variant);
}

}  // namespace strata::models
