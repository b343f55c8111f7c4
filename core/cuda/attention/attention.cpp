#include "core/cuda/attention/attention.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/error.h"

namespace strata::cuda {
namespace {

#ifdef STRATA_WITH_CUDNN
constexpr bool kBuiltWithCudnn = true;
#else
constexpr bool kBuiltWithCudnn = false;
#endif

// The module is never unloaded: cuDNN keeps threads and exit handlers.
std::unique_ptr<FusedAttention> open_fused() {
  if (!kBuiltWithCudnn) throw Error("this build has no cuDNN");
  Dl_info plugin{};
  STRATA_CHECK(dladdr(reinterpret_cast<void*>(&open_fused), &plugin) != 0);
  const auto path = std::filesystem::path(plugin.dli_fname).replace_filename(kFusedAttentionModule);
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, kFusedAttentionEntry);
  if (entry == nullptr) throw Error("cuDNN did not load: {}", dlerror());
  return std::unique_ptr<FusedAttention>(reinterpret_cast<OpenFusedAttention>(entry)());
}

}  // namespace

AttentionKernels::AttentionKernels(CudaAttention choice) {
  preload_tiled();
  if (choice == CudaAttention::tiled) return;
  try {
    fused_ = open_fused();
  } catch (const std::exception& error) {
    why_not_fused_ = error.what();
  }
}

std::string AttentionKernels::describe(const ops::AttentionShape& shape, DType dtype) {
  const std::string why_not = fused_ ? fused_->refusal(shape, dtype) : why_not_fused_;
  if (fused_ && why_not.empty()) return fmt::format("{} fused attention, not deterministic", fused_->name());
  return why_not.empty() ? "tiled attention on cuBLAS"
                         : fmt::format("tiled attention on cuBLAS ({})", why_not);
}

}  // namespace strata::cuda
