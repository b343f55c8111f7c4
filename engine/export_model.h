#pragma once

// What a run writes at its end.

#include "engine/folder/run_folder.h"
#include "engine/run/engine.h"
#include "engine/run_base.h"

namespace strata::engine {

// What export.dtype comes to. `resolved` has its precision. `earlier` is the checkpoint to go on from, if
// any.
DType settle_export_dtype(const Job& resolved, const std::optional<InitialWeights>& weights,
                          const checkpoint::Manifest* earlier);

struct ExportParts {
  const Job& job;
  const Environment& environment;
  const ModelInputs& inputs;
  DType dtype;
  RunBase& base;
  Engine& engine;
  RunFolder* folder;  // only on the first rank
  Ranks& ranks;
  Reporter& reporter;
};

// All ranks. Writes model/ and, for LoRA, adapter/. Frozen tensors come from `base`, which has all their
// bits. Without any, the ranks share out the model's files.
void export_model(const ExportParts& parts);

}  // namespace strata::engine
