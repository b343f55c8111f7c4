#pragma once

#include "core/ranks.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// All ranks. Settles model.lora.train_tokens, and gives the model of `inputs` those rows to train. For `auto`
// it reads the data and the base's tables, unless the run goes on from `earlier`, whose tokens it keeps.
void settle_train_tokens(const Job& job, ModelInputs& inputs, const checkpoint::Manifest* earlier,
                         Datasets& datasets, Ranks& ranks);

}  // namespace strata::engine
