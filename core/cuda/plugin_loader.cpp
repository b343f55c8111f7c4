#include "core/cuda/plugin_loader.h"

#include <dlfcn.h>

#include <cstdlib>

#include "core/error.h"
#include "core/file.h"
#include "core/installation.h"

#define STRATA_QUOTE(name) #name
#define STRATA_NAME_OF(macro) STRATA_QUOTE(macro)

namespace strata {
namespace {

std::filesystem::path plugin_path(bool emulated, const CudaFiles& files) {
  const std::filesystem::path folder = files.plugin_folder.empty() ? plugin_folder() : files.plugin_folder;
  return folder / (emulated ? "libstrata_cuda_emulated.so" : "libstrata_cuda.so");
}

void require_plugin_file(const std::filesystem::path& path, bool emulated) {
  if (path_exists(path)) return;
  if (emulated) {
    throw InputError(
        "The emulated CUDA plug-in {} is missing. Only a build tree with tests and a CUDA toolkit has it.",
        path.string());
  }
  throw InputError(
      "The CUDA plug-in {} is missing. Install strata-cuda, build Strata with the CUDA toolkit (12 or "
      "newer), or set "
      "device: cpu.",
      path.string());
}

}  // namespace

bool has_nvidia_driver(const CudaFiles& files) {
  return dlopen(files.driver.c_str(), RTLD_LAZY | RTLD_LOCAL) != nullptr;
}

const CudaPlugin& load_cuda_plugin(bool emulated, const CudaFiles& files) {
  // By default CUDA maps all streams onto 8 hardware queues, in which a copy can stall behind another
  // stream's wait. A job has up to 10 streams, and NCCL its own. CUDA reads this once. A user's own setting
  // wins.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (!emulated && !has_nvidia_driver(files)) {
    throw InputError(
        "No NVIDIA driver is installed ({}). Install one, give the container its GPUs (docker run --gpus "
        "all), "
        "or set device: cpu.",
        dlerror());
  }
  const std::filesystem::path path = plugin_path(emulated, files);
  require_plugin_file(path, emulated);

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw InputError(
        "The CUDA plug-in {} cannot be loaded: {}. If one of NVIDIA's libraries is missing, install it or "
        "add its "
        "folder to LD_LIBRARY_PATH.",
        path.string(), dlerror());
  }
  void* entry_point = dlsym(library, STRATA_NAME_OF(STRATA_CUDA_ENTRY_POINT));
  if (entry_point == nullptr) {
    throw InputError(
        "The CUDA plug-in {} belongs to another version of Strata. Build or install both together.",
        path.string());
  }
  return *reinterpret_cast<const CudaPlugin* (*)()>(entry_point)();
}

std::unique_ptr<Device> open_cuda_device(const CudaOptions& options) {
  return load_cuda_plugin(options.emulated).open_device(options);
}

}  // namespace strata
