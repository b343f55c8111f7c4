#pragma once

// What cuBLASLt's opaque descriptors hold, with the defaults of its manual.

#include <cublasLt.h>

#include <array>
#include <cstdint>

#include "tests/emulator/machine.h"

namespace strata::emulator {

// Column-major: element (i, j) lies i + j * leading elements from the start.
struct Layout {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int32_t batches = 1;
  int64_t batch_step = 0;

  bool operator==(const Layout&) const = default;
};

struct Description {
  int32_t operation_a = CUBLAS_OP_N;
  int32_t operation_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  const void* bias = nullptr;
  std::array<const void*, 2> factor_scales = {};  // of A and B, on the device; null stands for 1
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};  // of A, B, C and D
};

template <typename Contents, typename Handle>
Contents& contents_of(Handle* handle) {
  require(handle != nullptr, "a descriptor is null");
  return *reinterpret_cast<Contents*>(handle);
}

// cublasLtGetStatusString gives the fault's text.
inline cublasStatus_t status_of(cudaError_t error) {
  if (error == cudaSuccess) return CUBLAS_STATUS_SUCCESS;
  return error == cudaErrorInvalidValue ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace strata::emulator
