#pragma once

#include <memory>

#include "core/device.h"
#include "core/reporter.h"
#include "engine/job/job.h"
#include "models/model.h"

namespace strata {

// The device that the job names. A GPU must first pass the self-test, with the model's attention in it; if
// only cuDNN's attention fails, Strata's own takes over.
std::unique_ptr<Device> open_device(const Job& job, const Model& model, Reporter& reporter,
                                    int local_rank = 0);

// The job's train.precision on that device.
DType working_dtype(const Job& job, const Device& device);

}  // namespace strata
