#pragma once

// Which of a model's frozen matrices are kept in a few bits.

#include <functional>
#include <optional>
#include <string>

#include "core/quantized.h"
#include "models/config_reader.h"
#include "models/parameter.h"

namespace strata::models {

struct QuantizedModules {
  Quantization format = Quantization::nf4;

  // Takes the plain name of one of the blocks' linear modules. For a layer's experts that is
  // ExpertsSpec::name with .gate_up_proj or .down_proj.
  std::function<bool(const std::string& module)> includes;
};

// What the `quantization_config` of a folder's whole config says its files hold, or nothing if it has none.
// A method that Strata does not read is an InputError.
std::optional<QuantizedModules> stored_quantization(const ConfigReader& config, const FileNaming& naming);

// The config of the same model in floats.
Json without_quantization(const Json& config);

}  // namespace strata::models
