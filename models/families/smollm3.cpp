#include <algorithm>

#include "models/families/families.h"

namespace strata::models {
namespace {

// Despite the key's name, 1 means that a layer has RoPE.
std::vector<bool> read_rope_layers(const ConfigReader& config) {
  const int64_t layers = config.size("num_hidden_layers", {}, kMaxLayers),
                interval = config.size("no_rope_layer_interval", 4);
  const Json* listed = config.find("no_rope_layers");
  std::vector<bool> has_rope;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool is_listed =
        listed != nullptr && listed->array() != nullptr && layer < std::ssize(*listed->array());
    const int64_t* entry = is_listed ? (*listed->array())[layer].integer() : nullptr;
    if (listed != nullptr && entry == nullptr)
      throw config.error("no_rope_layers",
                         fmt::format("must list 0 or 1 for each of the {} layers.", layers));
    has_rope.push_back((entry != nullptr ? *entry : (layer + 1) % interval) != 0);
  }
  return has_rope;
}

}  // namespace

// Llama without RoPE in every fourth layer.
Architecture describe_smollm3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
      "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
      "tie_word_embeddings": true, "pad_token_id": 128004})");
  const std::vector<bool> has_rope = read_rope_layers(config);
  const bool slides = config.find("sliding_window") != nullptr && config.flag("use_sliding_window", false);
  const auto types =
      read_layer_types(config, kSliding, [&](int64_t layer) { return !slides || has_rope[layer]; });
  if (!config.flag("use_sliding_window", false) && std::ranges::count(types, kSliding) > 0)
    throw config.error("layer_types", "has sliding_attention, which needs use_sliding_window.");

  LlamaVariant variant = {.class_name = "SmolLM3ForCausalLM", .mlp_bias = config.flag("mlp_bias", false)};
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.window = [&](int64_t layer) { return read_window(config, types[layer]); };
  Architecture model = describe_llama_variant(config, variant);
  model.rope_theta = 2e6;
  for (size_t layer = 0; layer < model.blocks.size(); ++layer)
    model.blocks[layer].attention.rope = has_rope[layer];
  return model;
}

}  // namespace strata::models
