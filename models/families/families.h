#pragma once

// Each family reads its keys of config.json, and composes units under the names that transformers uses.

#include "models/config_reader.h"
#include "models/model.h"

namespace strata {

constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxWidth = int64_t{1} << 20;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadSize = 1024;

Model build_gpt2(const ConfigReader& config, const TensorShare& share);
Model build_llama(const ConfigReader& config, const TensorShare& share);
Model build_mistral(const ConfigReader& config, const TensorShare& share);
Model build_qwen2(const ConfigReader& config, const TensorShare& share);
Model build_qwen3(const ConfigReader& config, const TensorShare& share);

// What all families spell alike.
ops::ActivationKind read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback);

}  // namespace strata
