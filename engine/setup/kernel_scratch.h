#pragma once

#include "core/device.h"
#include "models/model.h"

namespace strata {

// The most scratch memory that any kernel of a job asks for. It calls the units on a stream that runs
// nothing, so the answer cannot drift from what they launch.
int64_t kernel_scratch_bytes(Device& device, const Model& model, const BatchShape& shape, bool trains);

}  // namespace strata
