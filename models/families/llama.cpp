#include "models/families/llama.h"

#include <cmath>

#include "models/units/block.h"
#include "models/units/head.h"

namespace strata {
namespace {

ops::AttentionShape read_heads(const ConfigReader& config, const LlamaVariant& variant, int64_t width) {
  ops::AttentionShape shape;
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
  shape.scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  return shape;
}

// A negative id counts from the end, as in PyTorch.
int32_t read_padding_id(const ConfigReader& config, int64_t vocabulary_size) {
  const int64_t id = config.integer("pad_token_id", vocabulary_size);
  if (id >= vocabulary_size || id < -vocabulary_size) return -1;
  return static_cast<int32_t>(id < 0 ? id + vocabulary_size : id);
}

}  // namespace

Model build_llama_variant(const ConfigReader& config, const TensorShare& share, const LlamaVariant& variant) {
  Model model = {.share = share};
  model.class_name = variant.class_name;
  model.width = config.size("hidden_size", {}, kMaxWidth);
  model.layers = config.size("num_hidden_layers", {}, kMaxLayers);
  model.max_positions =
      config.size("max_position_embeddings", variant.default_max_positions, Rope::kMaxPositions);
  model.vocabulary_size = config.size("vocab_size");
  model.naming.optional_prefix = "model.";

  const ops::AttentionShape heads = read_heads(config, variant, model.width);
  model.rope = Rope::read(config, heads.head_size, model.max_positions);
  const int64_t hidden_width = config.size("intermediate_size", {}, 4 * kMaxWidth);
  const ops::ActivationKind activation = read_activation(config, "hidden_act", "silu");
  const auto epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  const auto deviation = static_cast<float>(config.real("initializer_range", 0.02));

  const Table tokens = Table::declare("model.embed_tokens.weight", model.vocabulary_size, deviation, model);
  const EmbeddingSpec embedding = {.tokens = tokens,
                                   .padding_id = read_padding_id(config, model.vocabulary_size)};
  model.units.push_back(std::make_unique<Embedding>(embedding, model));

  const auto norm = [&](const std::string& name) { return NormSpec{name, ops::NormKind::rms, epsilon}; };
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    const std::string attention = name + ".self_attn.";
    const std::string mlp = name + ".mlp.";
    BlockSpec block = {.name = name};
    block.attention_norm = norm(name + ".input_layernorm");
    block.attention.shape = heads;
    block.attention.shape.window = variant.window(layer);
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
    model.units.push_back(std::make_unique<Block>(block, model));
  }

  const Table table = head_table(config.flag("tie_word_embeddings", false), tokens, deviation, model);
  model.units.push_back(std::make_unique<Head>(norm("model.norm"), table, model));
  return model;
}

Model build_llama(const ConfigReader& config, const TensorShare& share) {
  LlamaVariant variant = {.class_name = "LlamaForCausalLM", .default_max_positions = 2048};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.mlp_bias = config.flag("mlp_bias", false);
  return build_llama_variant(config, share, variant);
}

}  // namespace strata
