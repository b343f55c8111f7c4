#pragma once

// Models that are published inside a vision wrapper. Strata trains the text model, under the names that the
// text-only class gives its tensors. Those of the wrapper appear only in files and in users' patterns.

#include <optional>
#include <span>
#include <vector>

#include "models/config_reader.h"
#include "models/parameter.h"
#include "strata/family.h"

namespace strata::models {

std::vector<std::string_view> wrapper_types();

// The config of the text model as the wrapper runs it, or nothing if `config` is no wrapper's. An unknown
// wrapper is an InputError. One of `others` may have a wrapper's model_type for a config without text_config.
std::optional<Json> text_config_of(const ConfigReader& config, std::span<const Family> others);

// The same for a model that leaves its wrapper, so with the wrapper's first and last tokens.
std::optional<Json> standalone_text_config(const ConfigReader& config, std::span<const Family> others);

// The wrapper's config around `text`, with the token ids and the dtype that only `text` states.
Json with_text_config(const Json& wrapper, const Json& text);

// For any model. `config` is all of config.json. It leaves out the tie.
FileNaming file_naming(const ConfigReader& config, const Architecture& architecture);

}  // namespace strata::models
