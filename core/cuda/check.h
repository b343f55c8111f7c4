#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace strata::cuda {

// CUDA keeps a call's error until it is read, and the next launch would report it as its own.
inline void forget_last_error() {
  cudaGetLastError();
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  forget_last_error();
  throw Error("CUDA failed in {}: {}.", what, cudaGetErrorString(status));
}

}  // namespace strata::cuda
