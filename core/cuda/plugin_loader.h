#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/device.h"

namespace strata {

enum class CudaAttention : uint8_t {
  fastest,  // cuDNN where it is present and supports the shape
  tiled,    // always Strata's own, which is deterministic
};

struct CudaOptions {
  bool emulated = false;  // the emulated plug-in, which only a build tree has
  int local_rank = 0;     // chooses the GPU
  CudaAttention attention = CudaAttention::fastest;
};

// Loads the plug-in from ../lib/strata beside the running program, and opens a GPU. An InputError says what
// is missing: the plug-in, one of NVIDIA's libraries, the driver, a new enough driver, or a GPU.
std::unique_ptr<Device> open_cuda_device(const CudaOptions& options);

}  // namespace strata
