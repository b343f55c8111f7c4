#pragma once

// The configs with which a trained model is served. They name every token that ends one of its turns.

#include <filesystem>
#include <vector>

#include "core/json.h"
#include "data/tokenizer.h"

namespace strata::engine {

struct ServingConfigs {
  Json model;       // config.json
  Json generation;  // generation_config.json

  std::vector<int32_t> stop_tokens() const;
};

// The tokenizer that a model is trained with, beside the one that it came with.
struct Tokenizers {
  const data::Tokenizer* used = nullptr;  // null if there is none
  bool is_replaced = false;
  const data::Tokenizer* original = nullptr;  // if it is replaced, and Strata can read it
};

// `folder` holds the model's generation_config.json, if it has one. `variables` are the chat template's.
// `answer_ends` are further tokens to stop at.
ServingConfigs serving_configs(const Json& config, const std::filesystem::path& folder,
                               const Tokenizers& tokenizers, const Json::Object& variables = {},
                               std::span<const int32_t> answer_ends = {});

// The id of the token with just this text.
std::optional<int32_t> token_with_text(const data::Tokenizer& tokenizer, std::string_view text);

}  // namespace strata::engine
