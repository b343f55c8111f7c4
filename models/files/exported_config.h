#pragma once

// The two JSON files of an exported model.

#include <filesystem>

#include "core/dtype.h"
#include "core/json.h"
#include "models/config_use.h"

namespace strata::models {

// config.json, spelt so that `transformers` 4 and 5 both build the model that Strata built from `config`.
Json exported_config(const Json& config, const ConfigUse& use, DType dtype);

// generation_config.json: that of `source_folder`, with the end tokens of `config` too. Once this file
// exists, `transformers` takes the end tokens from it alone. Unless `keeps_token_ids`, every id is the
// config's.
Json exported_generation_config(const Json& config, const std::filesystem::path& source_folder,
                                bool keeps_token_ids);

}  // namespace strata::models
