#pragma once

#include <cuda_runtime.h>

#include "core/cuda/check.h"
#include "core/cuda/geometry.h"
#include "core/cuda/view.h"

namespace strata::cuda {

// CUDA loads a kernel at its first launch unless asked earlier, and loading waits for the kernels that are
// running: for ever, if one of them is a collective that depends on this launch.
template <typename... Parameters>
void preload(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)), "loading a kernel");
}

// The one way to start a kernel, so that the same sources build for the emulator. Shared memory is static.
template <typename... Parameters, typename... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Geometry& geometry, cudaStream_t stream,
            const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<geometry.grid, geometry.block, 0, stream>>>(arguments...);
#else
  emulator::launch(name, kernel, geometry.grid, geometry.block, stream, Parameters{arguments}...);
#endif
  check(cudaGetLastError(), name);
}

}  // namespace strata::cuda
