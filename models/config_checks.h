#pragma once

#include "models/build_model.h"
#include "models/config_reader.h"

namespace strata::models {

// Once a family has read what it needs: refuses the keys with which `transformers` would build another
// model, and a misspelt key of a config that was typed into a job.
void check_config(const ConfigReader& config, ConfigOrigin origin, const Model& model, Reporter& reporter);

}  // namespace strata::models
