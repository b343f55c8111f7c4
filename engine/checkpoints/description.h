#pragma once

// What a checkpoint records of its job, beside the state.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "engine/run_base.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// `resolved` is `job` with its `auto` values filled in.
std::vector<checkpoint::SavedSetting> settings_of(const Job& job, const Job& resolved);

// Of the contents, wherever they lie. The data's includes its order, since a position means nothing in
// another. For the base's digests it follows `earlier`, the checkpoint to go on from: that may have none, and
// RunBase has compared them.
checkpoint::Identity identity_of(const Job& resolved, const ModelInputs& inputs,
                                 const std::optional<InitialWeights>& weights, const Samples& data,
                                 const checkpoint::Manifest* earlier);

// What new checkpoints record: the same, with this base's digests.
checkpoint::Identity identity_to_save(checkpoint::Identity identity, const RunBase& base);

// The files of a Hugging Face folder other than its weights. They pass through `scratch`, a new folder.
std::map<std::string, std::string> attachments_of(const Job& job, const ModelInputs& inputs,
                                                  const RunBase& base, const std::filesystem::path& scratch);

}  // namespace strata::engine
