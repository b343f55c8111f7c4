#include "core/cuda/requirements.h"

#include <string>

#include "core/error.h"

namespace strata::cuda {
namespace {

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

void require_driver(const DriverReport& report) {
  if (report.status == cudaErrorStubLibrary) {
    throw InputError(
        "The libcuda.so.1 that was found is the CUDA toolkit's stub, not a driver. Take the stubs folder out "
        "of "
        "LD_LIBRARY_PATH.");
  }
  if (report.status != cudaErrorInsufficientDriver) return;
  if (report.driver_version == 0)
    throw InputError("No NVIDIA driver is installed. Install one, or set device: cpu.");
  throw InputError(
      "The NVIDIA driver is too old: it supports CUDA {}, and Strata was built with CUDA {}. Update the "
      "driver, or "
      "build Strata with an older toolkit (12 at least).",
      version_text(report.driver_version), version_text(report.runtime_version));
}

}  // namespace

int choose_gpu(const DriverReport& report, int local_rank) {
  require_driver(report);
  if (report.status == cudaErrorNoDevice || (report.status == cudaSuccess && report.gpus == 0)) {
    throw InputError(
        "The NVIDIA driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set device: cpu.");
  }
  if (report.status != cudaSuccess) {
    throw InputError("The NVIDIA driver cannot be used: {}. Check nvidia-smi, or set device: cpu.",
                     report.status_text);
  }
  if (report.gpus == 1) return 0;
  if (local_rank >= report.gpus) {
    throw InputError(
        "This machine has {} GPUs, and at least {} ranks were started on it. Start one rank for each GPU.",
        report.gpus, local_rank + 1);
  }
  return local_rank;
}

void require_supported_gpu(std::string_view name, int architecture) {
  if (architecture >= 80) return;
  throw InputError(
      "The {} has compute capability {}.{}, and Strata needs 8.0 or newer (A100, RTX 30 series). Use another "
      "GPU, or "
      "set device: cpu.",
      name, architecture / 10, architecture % 10);
}

void require_kernels_for_gpu(std::string_view name, int architecture, cudaError_t status) {
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction &&
      status != cudaErrorUnsupportedPtxVersion) {
    return;
  }
  throw InputError(
      "The CUDA plug-in has no kernels for the {}. Build Strata with -DSTRATA_CUDA_ARCHITECTURE={}, or with "
      "-DSTRATA_CUDA_RELEASE=ON for every supported GPU.",
      name, architecture);
}

}  // namespace strata::cuda
