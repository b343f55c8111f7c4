#pragma once

// Each family reads its keys of config.json, and names its layers as transformers does.

#include <functional>
#include <optional>
#include <span>

#include "models/architecture.h"
#include "models/branch.h"
#include "models/config_reader.h"

namespace strata::models {

struct BuiltInFamily {
  std::string_view model_type;
  Architecture (*describe)(const ConfigReader&);
  Lowering lower = pre_norm_branches;
};

std::span<const BuiltInFamily> built_in_families();

// By model_type. `others` are only named, where that is unknown.
const BuiltInFamily& find_built_in(const ConfigReader& config, std::span<const Family> others);

// By a family that a program brought.
Architecture describe_outside(const ConfigReader& config, const Family& family);

Architecture describe_gpt2(const ConfigReader& config);
Architecture describe_llama(const ConfigReader& config);
Architecture describe_mistral(const ConfigReader& config);
Architecture describe_qwen2(const ConfigReader& config);
Architecture describe_qwen3(const ConfigReader& config);

// What all families spell alike.
MlpSpec::Activation read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback);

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
