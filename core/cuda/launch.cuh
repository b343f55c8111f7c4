#pragma once

#include <cuda_runtime.h>

#include "core/cuda/check.h"
#include "core/cuda/view.h"

namespace strata::cuda {

struct Geometry {
  dim3 grid;
  dim3 block;
};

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
