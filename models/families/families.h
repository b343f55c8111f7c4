#pragma once

// Each family reads its keys of config.json, and names its layers as transformers does.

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

}  // namespace strata::models
