#pragma once

// All that the program and the CUDA plug-in know of each other.

#include <memory>

#include "core/cuda/plugin_loader.h"
#include "core/device.h"

namespace strata {

struct CudaPlugin {
  std::unique_ptr<Device> (*open_device)(const CudaOptions& options);
};

// The plug-in's entry point, a C function that returns its CudaPlugin. Raise the number with any change to
// CudaPlugin, Device or Op, so that a plug-in from another version is refused.
#define STRATA_CUDA_ENTRY_POINT strata_cuda_plugin_5

}  // namespace strata
