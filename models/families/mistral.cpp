#include "models/families/families.h"

namespace strata::models {

Architecture describe_mistral(const ConfigReader& config) {
  if (config.find("layer_types") != nullptr) {
    throw config.unsupported("layer_types", "Every layer of a mistral model has the same window.");
  }
  const int64_t window = config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
  LlamaVariant variant = {
      .class_name = "MistralForCausalLM", .default_max_positions = 131072, .default_kv_heads = 8};
  variant.window = [window](int64_t /*layer*/) { return window; };
  return describe_llama_variant(config, variant);
}

}  // namespace strata::models
