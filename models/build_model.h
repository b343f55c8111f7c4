#pragma once

#include <span>
#include <string>

#include "core/reporter.h"
#include "models/config_reader.h"
#include "models/model.h"

namespace strata::models {

enum class ConfigOrigin : uint8_t {
  file,  // other programs leave keys of their own there
  job,   // typed by the user, so a key that nothing reads is likely a mistake
  run,   // a run has trained it, so the model is what Strata makes of it, whatever `transformers` would
};

// The model that a config.json describes. A feature that Strata does not implement is an InputError that
// starts with `source` and names the key. `families` come before the built-in ones. Model::config has no
// quantization_config, since exports are floats.
Model build_model(const Json& config, const std::string& source, ConfigOrigin origin, Reporter& reporter,
                  std::span<const Family> families = {});

// The units and groups of `origin`'s architecture, for one rank's share of it.
Model assemble(const Model& origin, const TensorShare& share, const ExpertShare& experts,
               const Tuning& tuning);

// One rank's share of a model. The degree divides Model::most_tensor_ranks, and with adapters the width too.
Model split_model(const Model& whole, const TensorShare& share, const ExpertShare& experts = {});

// The same, with frozen tensors or adapters. A bias is not trained unless its matrix is.
Model tune_model(const Model& whole, const Tuning& tuning);

// Once a family has read what it needs: refuses the keys with which `transformers` would build another
// model, and a misspelt key of a config that was typed into a job.
void check_config(const ConfigReader& config, ConfigOrigin origin, const Model& model, Reporter& reporter);

}  // namespace strata::models
