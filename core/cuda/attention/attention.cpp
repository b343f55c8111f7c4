#include "core/cuda/attention/attention.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "core/cuda/attention/fused.h"
#include "core/cuda/attention/sinks.h"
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
std::shared_ptr<cudnn::Library> open_cudnn(const Gpu& gpu) {
  if (!kBuiltWithCudnn) throw Error("this build has no cuDNN");
  Dl_info plugin{};
  STRATA_CHECK(dladdr(reinterpret_cast<void*>(&open_cudnn), &plugin) != 0);
  const auto path = std::filesystem::path(plugin.dli_fname).replace_filename(cudnn::kModule);
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, cudnn::kEntry);
  if (entry == nullptr) throw Error("cuDNN 9 did not load: {}", dlerror());
  return std::shared_ptr<cudnn::Library>(reinterpret_cast<cudnn::OpenLibrary>(entry)(gpu.architecture));
}

std::string with_reason(std::string_view text, const std::string& reason) {
  return reason.empty() ? std::string(text) : fmt::format("{} ({})", text, reason);
}

}  // namespace

AttentionKernels::AttentionKernels(const Gpu& gpu, const CudaOptions& options)
    : gpu_(gpu), choice_(options.attention) {
  preload_tiled();
  preload_sinks();
  if (choice_ == CudaAttention::tiled) return;
  fused::preload_kernels(gpu);
  if (choice_ != CudaAttention::fastest) return;
  try {
    cudnn_.emplace(options.cudnn ? options.cudnn : open_cudnn(gpu));
  } catch (const std::exception& error) {
    why_no_cudnn_ = error.what();
  }
}

// Both fused attentions move 16 bytes at a time, and cuDNN takes no shape that Strata's does not.
bool AttentionKernels::can_fuse(const cudnn::Problem& problem) const {
  const auto is_aligned = [](const ConstTensor& x) {
    return reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && (x.dtype == DType::f32 || x.stride % 8 == 0);
  };
  return choice_ != CudaAttention::tiled &&
         fused::refusal(problem.shape, problem.operands[cudnn::kQ].dtype).empty() &&
         std::ranges::all_of(problem.operands, is_aligned);
}

template <AttentionOp EachOp>
void AttentionKernels::launch(const EachOp& op, const LaunchContext& context) {
  if (op.q.empty()) return;
  const cudnn::Problem problem(op);
  if (!can_fuse(problem)) {
    launch_tiled(op, context);
  } else if (!cudnn_ || !cudnn_->launch(problem, context)) {
    fused::run(op, context);
  }
  if constexpr (std::same_as<EachOp, ops::AttentionBackward>) launch_sinks_backward(op, context);
}

template <AttentionOp EachOp>
int64_t AttentionKernels::scratch_bytes(const EachOp& op) {
  const cudnn::Problem problem(op);
  int64_t bytes = 0;
  if (can_fuse(problem)) {
    bytes = std::max(fused::scratch_bytes(op, gpu_), cudnn_ ? cudnn_->scratch_bytes(problem) : 0);
  } else {
    ScratchSpace tiled;
    cut_buffers(op, tiled);
    bytes = tiled.used_bytes();
  }
  if constexpr (std::same_as<EachOp, ops::AttentionBackward>) return std::max(bytes, sinks_scratch_bytes(op));
  return bytes;
}

template <AttentionOp EachOp>
std::string AttentionKernels::prepare(const EachOp& op) {
  const cudnn::Problem problem(op);
  const std::string failure = cudnn_ && can_fuse(problem) ? cudnn_->prepare(problem) : "";
  if (failure.empty()) return {};
  return fmt::format("{}. Strata's fused attention takes its place, {}.", failure, kCostOfFusedAttention);
}

template void AttentionKernels::launch(const ops::Attention&, const LaunchContext&);
template void AttentionKernels::launch(const ops::AttentionBackward&, const LaunchContext&);
template int64_t AttentionKernels::scratch_bytes(const ops::Attention&);
template int64_t AttentionKernels::scratch_bytes(const ops::AttentionBackward&);
template std::string AttentionKernels::prepare(const ops::Attention&);
template std::string AttentionKernels::prepare(const ops::AttentionBackward&);

std::string AttentionKernels::describe(const ops::AttentionShape& shape, DType dtype) {
  constexpr std::string_view own = "Strata's fused attention";
  if (dtype != DType::bf16) return "tiled attention on cuBLAS (the fused ones take only bf16)";
  if (const std::string why = fused::refusal(shape, dtype); !why.empty() || choice_ == CudaAttention::tiled)
    return with_reason(fmt::format("tiled attention on cuBLAS, {}", kCostOfTiledAttention), why);
  if (choice_ == CudaAttention::portable) return fmt::format("{} without Hopper's instructions", own);
  if (!cudnn_) return with_reason(own, why_no_cudnn_);

  const std::string not_dense = cudnn_->refusal(shape, cudnn::Layout::dense);
  const std::string not_packed = cudnn_->refusal(shape, cudnn::Layout::packed);
  if (!not_dense.empty() && !not_packed.empty()) return with_reason(own, not_dense);
  std::string theirs = fmt::format("{} fused attention, not deterministic", cudnn_->name());
  if (not_packed.empty()) return theirs;
  return with_reason(
      fmt::format("{}, on whole sequences of a multiple of 128 tokens; {} on other documents", theirs, own),
      not_packed);
}

}  // namespace strata::cuda
