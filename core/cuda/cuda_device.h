#pragma once

#include <memory>

#include "core/cuda/plugin_loader.h"
#include "core/device.h"

namespace strata::cuda {

// An InputError says why no GPU can be used.
std::unique_ptr<Device> open_device(const CudaOptions& options);

}  // namespace strata::cuda
