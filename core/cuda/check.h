#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace strata::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error("CUDA failed in {}: {}.", what, cudaGetErrorString(status));
}

}  // namespace strata::cuda
