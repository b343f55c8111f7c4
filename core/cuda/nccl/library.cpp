#include "core/cuda/nccl/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "core/error.h"

namespace strata::cuda {
namespace {

// NCCL_LAUNCH_ORDER_IMPLICIT came with 2.26, whose non-blocking communicators hang now and then.
constexpr int kOldestVersion = 22703;

std::string release_name(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;  // the encoding changed at 2.9
  return fmt::format("{}.{}.{}", version / major_unit, version % major_unit / 100, version % 100);
}

std::string library_file() {
#ifdef STRATA_CUDA_EMULATED
  Dl_info plugin{};
  STRATA_CHECK(dladdr(&kOldestVersion, &plugin) != 0);
  return std::filesystem::path(plugin.dli_fname).replace_filename("libstrata_nccl_emulated.so");
#else
  return "libnccl.so.2";
#endif
}

template <typename Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr)
    throw InputError("{} has no {}. Install NCCL {} or newer.", library_file(), name,
                     release_name(kOldestVersion));
}

void require_version(void* library) {
  decltype(&ncclGetVersion) get_version = nullptr;
  find(library, "ncclGetVersion", get_version);
  int version = 0;
  if (get_version(&version) == ncclSuccess && version >= kOldestVersion) return;
  throw InputError(
      "{} is NCCL {}, but Strata needs {} or newer. Install that (libnccl2), or put its folder first in "
      "LD_LIBRARY_PATH.",
      library_file(), release_name(version), release_name(kOldestVersion));
}

}  // namespace

NcclLibrary load_nccl() {
  // Two communicators on one GPU can deadlock unless their kernels start in the order in which they were
  // issued. NCCL offers that only through the environment. A user's own setting wins.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
  // Otherwise each algorithm takes its device memory in the first collective whose size suits it.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);

  void* library = dlopen(library_file().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw InputError(
        "A job on several GPUs needs NCCL, which cannot be loaded: {}. Install it (libnccl2), or add its "
        "folder to "
        "LD_LIBRARY_PATH.",
        dlerror());
  }
  require_version(library);

  NcclLibrary nccl{};
  find(library, "ncclGetUniqueId", nccl.get_unique_id);
  find(library, "ncclCommInitRankConfig", nccl.init_rank);
  find(library, "ncclCommGetAsyncError", nccl.get_async_error);
  find(library, "ncclCommFinalize", nccl.finalize);
  find(library, "ncclCommDestroy", nccl.destroy);
  find(library, "ncclCommAbort", nccl.abort);
  find(library, "ncclGetErrorString", nccl.get_error_string);
  find(library, "ncclGetLastError", nccl.get_last_error);
  find(library, "ncclGroupStart", nccl.group_start);
  find(library, "ncclGroupEnd", nccl.group_end);
  find(library, "ncclAllReduce", nccl.all_reduce);
  find(library, "ncclAllGather", nccl.all_gather);
  find(library, "ncclReduceScatter", nccl.reduce_scatter);
  find(library, "ncclReduce", nccl.reduce);
  find(library, "ncclBroadcast", nccl.broadcast);
  find(library, "ncclSend", nccl.send);
  find(library, "ncclRecv", nccl.receive);
  return nccl;
}

}  // namespace strata::cuda
