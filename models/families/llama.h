#pragma once

#include <functional>
#include <optional>

#include "models/families/families.h"

namespace strata::models {

// How a family differs from Llama.
struct LlamaVariant {
  std::string class_name;
  int64_t default_max_positions = 0;
  std::optional<int64_t> default_kv_heads;   // else one for each query head
  std::optional<int64_t> default_head_size;  // else width / heads
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  std::function<int64_t(int64_t layer)> window = [](int64_t /*layer*/) { return 0; };
};

Architecture describe_llama_variant(const ConfigReader& config, const LlamaVariant& variant);

}  // namespace strata::models
