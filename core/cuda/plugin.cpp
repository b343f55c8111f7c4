#include "core/cuda/plugin.h"

#include "core/cuda/cuda_device.h"

extern "C" __attribute__((visibility("default"))) const strata::CudaPlugin* STRATA_CUDA_ENTRY_POINT() {
  static constexpr strata::CudaPlugin plugin{.open_device = strata::cuda::open_device};
  return &plugin;
}
