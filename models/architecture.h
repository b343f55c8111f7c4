#pragma once

#include <cstdint>
#include <string>

#include "strata/family.h"

namespace strata::models {

constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxWidth = int64_t{1} << 20;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadSize = 1024;
constexpr int64_t kMaxExpertsInAll = int64_t{1} << 17;  // over all layers

inline bool has_attention(const BlockSpec& block) {
  return !block.gated_delta && !block.short_convolution && !block.latent_attention;
}

inline bool takes_config_rope(const BlockSpec& block) {
  return has_attention(block) && block.attention.rope && !block.attention.own_rope;
}

// What keeps the layers from being built as a family describes them, or "" if nothing does.
std::string find_flaw(const Architecture& architecture);

// What decides the model's results, and does not show in its tensors' names and shapes. Checkpoints hold a
// digest of it, so the text for a given model must never change.
std::string arithmetic_of(const Architecture& architecture);

}  // namespace strata::models
