#include "core/cuda/attention/attention.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "core/cuda/attention/fused.h"
#include "core/cuda/attention/tiled.h"
#include "core/cuda/attention/tiles.h"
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

template <typename AnyAttention>
bool suits(FusedAttention* fused, const AnyAttention& op) {
  return fused != nullptr && fused->refusal(op.shape, op.q.dtype).empty();
}

template <typename AnyAttention>
void launch_best(FusedAttention* fused, const AnyAttention& op, const LaunchContext& context) {
  if (op.q.empty()) return;
  if (!suits(fused, op) || !fused->launch(op, context)) launch_tiled(op, context);
}

// cuDNN may still decline at launch, for instance an unaligned operand, so the tiled version always has room.
template <typename AnyAttention>
int64_t scratch_for_either(FusedAttention* fused, const AnyAttention& op) {
  ScratchSpace tiled;
  cut_buffers(op, tiled);
  return std::max(tiled.used_bytes(), suits(fused, op) ? fused->scratch_bytes(op) : 0);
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

AttentionKernels::~AttentionKernels() = default;

void AttentionKernels::launch(const ops::Attention& op, const LaunchContext& context) {
  launch_best(fused_.get(), op, context);
}

void AttentionKernels::launch(const ops::AttentionBackward& op, const LaunchContext& context) {
  launch_best(fused_.get(), op, context);
}

int64_t AttentionKernels::scratch_bytes(const ops::Attention& op) {
  return scratch_for_either(fused_.get(), op);
}

int64_t AttentionKernels::scratch_bytes(const ops::AttentionBackward& op) {
  return scratch_for_either(fused_.get(), op);
}

std::string AttentionKernels::describe(const ops::AttentionShape& shape, DType dtype) {
  const std::string why_not = fused_ ? fused_->refusal(shape, dtype) : why_not_fused_;
  if (fused_ && why_not.empty()) return fmt::format("{} fused attention, not deterministic", fused_->name());
  return why_not.empty() ? "tiled attention on cuBLAS"
                         : fmt::format("tiled attention on cuBLAS ({})", why_not);
}

}  // namespace strata::cuda
