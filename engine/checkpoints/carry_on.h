#pragma once

// Where a run stands in its data when it goes on from a checkpoint, whose job may have been another.

#include "engine/setup/defaults.h"

namespace strata::engine {

// The order that the checkpoint's run read its data in. Format 1 does not record one, so there it is rebuilt
// from the saved job; it has no sources if that job's files have changed or gone.
checkpoint::DataOrder order_of(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                               const Samples& data, const ModelInputs& inputs,
                               const Environment& environment);

// The checkpoint's progress, as this job goes on from it. `data` has been told the order.
checkpoint::Progress progress_from(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                                   const Samples& data);

}  // namespace strata::engine
