#pragma once

// What a machine needs to run the plug-in. Each function throws an InputError that says what it lacks.

#include <cuda_runtime_api.h>

#include <string_view>

namespace strata::cuda {

// Versions are as CUDA counts them: 12040 for 12.4.
struct DriverReport {
  cudaError_t status = cudaSuccess;  // of cudaGetDeviceCount
  std::string_view status_text;
  int gpus = 0;
  int driver_version = 0;  // 0: no driver
  int runtime_version = CUDART_VERSION;
};

// The GPU of a local rank. A lone visible GPU is taken to be this rank's own, as a scheduler that binds GPUs
// to tasks shows it.
int choose_gpu(const DriverReport& report, int local_rank);

// `architecture` is 90 for sm_90.
void require_supported_gpu(std::string_view name, int architecture);

// `status` is what loading a kernel gave.
void require_kernels_for_gpu(std::string_view name, int architecture, cudaError_t status);

}  // namespace strata::cuda
