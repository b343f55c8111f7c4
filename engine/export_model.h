#pragma once

// What a run writes at its end.

#include "engine/folder/run_folder.h"
#include "engine/run_base.h"

namespace strata::engine {

// What export.dtype comes to. `resolved` has its precision. `earlier` is the checkpoint to go on from, if
// any.
DType settle_export_dtype(const Job& resolved, const std::optional<InitialWeights>& weights,
                          const checkpoint::Manifest* earlier);

// Writes model/ and, for LoRA, adapter/. Frozen tensors come from `base`, which has all their bits, and the
// others from `trained`.
void export_model(const Job& job, const ModelInputs& inputs, DType dtype, RunBase& base,
                  const models::ReadParameter& trained, RunFolder& folder, Reporter& reporter);

}  // namespace strata::engine
