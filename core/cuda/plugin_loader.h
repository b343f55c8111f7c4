#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "core/device.h"
#include "core/reporter.h"

namespace strata {

namespace cuda::cudnn {
class Library;
}

// Each leaves to a later one what it does not take itself. Only the first is not deterministic.
enum class CudaAttention : uint8_t {
  fastest,   // cuDNN's
  fused,     // Strata's own, on tensor cores
  portable,  // the same, and the experts, without Hopper's instructions: a test there runs what other GPUs do
  tiled,     // from cuBLAS products
};

// For people who are told of a fallback.
constexpr std::string_view kCostOfFusedAttention = "which does at least a quarter more arithmetic";
constexpr std::string_view kCostOfTiledAttention = "which on an H100 takes 7 times as long as cuDNN's";

struct CudaOptions {
  bool emulated = false;  // the emulated plug-in, which only a build tree has
  int local_rank = 0;     // chooses the GPU
  CudaAttention attention = CudaAttention::fastest;
  bool fuses_products = true;                   // Strata's kernels on tensor cores, other than attention
  Reporter* reporter = nullptr;                 // optional; must outlive the calls that make host arenas
  std::shared_ptr<cuda::cudnn::Library> cudnn;  // a test's stand-in for the real one
};

// All that the program and the CUDA plug-in know of each other.
struct CudaPlugin {
  std::unique_ptr<Device> (*open_device)(const CudaOptions& options);
};

// The plug-in's entry point, a C function that returns its CudaPlugin. Raise the number with any change to
// CudaPlugin, Device or Op, so that a plug-in from another version is refused.
#define STRATA_CUDA_ENTRY_POINT strata_cuda_plugin_7

// The files that the loader opens. Tests name others.
struct CudaFiles {
  std::string driver = "libcuda.so.1";
  std::filesystem::path plugin_folder;  // empty: ../lib/strata beside the running program
};

// False on a machine that simply has no NVIDIA driver. Loads nothing but the driver's library.
bool has_nvidia_driver(const CudaFiles& files = {});

// The plug-in stays loaded until the process ends.
const CudaPlugin& load_cuda_plugin(bool emulated, const CudaFiles& files = {});

// Loads the plug-in from ../lib/strata beside the running program, and opens a GPU. An InputError says what
// is missing: the plug-in, one of NVIDIA's libraries, the driver, a new enough driver, or a GPU.
std::unique_ptr<Device> open_cuda_device(const CudaOptions& options);

}  // namespace strata
