#include "models/families/families.h"

namespace strata::models {
namespace {

// The window of each layer: as layer_types says, or else from layer max_window_layers on.
std::vector<int64_t> read_windows(const ConfigReader& config) {
  const int64_t first_sliding = config.integer("max_window_layers", 28);
  const int64_t size = config.integer("sliding_window", 4096);
  const bool enabled = config.flag("use_sliding_window", false) && !config.is_null("sliding_window");
  if (enabled && size < 1) throw config.error("sliding_window", "must be at least 1.");

  std::vector<int64_t> windows;
  for (const std::string_view type :
       read_layer_types(config, kSliding, [&](int64_t layer) { return !enabled || layer < first_sliding; })) {
    if (type == kSliding && !enabled) {
      throw config.error("layer_types",
                         "has sliding_attention, which needs use_sliding_window and sliding_window.");
    }
    windows.push_back(type == kSliding ? size : 0);
  }
  return windows;
}

LlamaVariant qwen_variant(const ConfigReader& config, const char* class_name) {
  LlamaVariant variant = {.class_name = class_name, .default_max_positions = 32768, .default_kv_heads = 32};
  variant.window = [windows = read_windows(config)](int64_t layer) { return windows[layer]; };
  return variant;
}

}  // namespace

Architecture describe_qwen2(const ConfigReader& config) {
  LlamaVariant variant = qwen_variant(config, "Qwen2ForCausalLM");
  variant.qkv_bias = true;
  return describe_llama_variant(config, variant);
}

Architecture describe_qwen3(const ConfigReader& config) {
  LlamaVariant variant = qwen_variant(config, "Qwen3ForCausalLM");
  variant.default_head_size = 128;
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.head_norms = true;
  return describe_llama_variant(config, variant);
}

}  // namespace strata::models
