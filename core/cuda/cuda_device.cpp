// The Device of a GPU, and the entry point through which the plug-in offers it.

#include <atomic>
#include <variant>

#include "core/cuda/arenas.h"
#include "core/cuda/cuda_stream.h"
#include "core/cuda/experts/experts.h"
#include "core/cuda/hopper/gated_product.h"
#include "core/cuda/kernels/dequantize.h"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/nccl/nccl_communicator.h"
#include "core/cuda/plugin_loader.h"
#include "core/cuda/requirements.h"
#include "core/text.h"

namespace strata::cuda {
namespace {

// Empty if the driver does not tell.
std::string pci_address_of(const Gpu& gpu) {
  char address[32] = {};
  if (cudaDeviceGetPCIBusId(address, sizeof address, gpu.ordinal) == cudaSuccess) return address;
  forget_last_error();
  return "";
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const Gpu& gpu, const std::string& name, const CudaOptions& options)
      : gpu_(gpu), attention_(gpu, options), reporter_(options.reporter) {
    size_t free_bytes = 0, total_bytes = 0;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "cudaMemGetInfo");
    info_ = {.kind = options.emulated ? "cuda-emulated" : "cuda",
             .description = name,
             .total_bytes = static_cast<int64_t>(total_bytes),
             .free_bytes = static_cast<int64_t>(free_bytes),
             .shares_host_memory = false,
             .has_bf16 = true,
             .pci_address = pci_address_of(gpu),
             .has_fp8 = gpu.architecture >= 89};
  }

  const DeviceInfo& info() const override { return info_; }

  int64_t free_bytes() const override {
    make_current(gpu_);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return static_cast<int64_t>(free);
  }

  std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) override {
    make_current(gpu_);
    return tier == Tier::device ? allocate_device_arena(bytes) : allocate_pinned_arena(bytes, notice_once());
  }

  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override {
    make_current(gpu_);
    // A copy from unpinned memory may read it when it is queued, before another rank has written it.
    return pin_pages(pages, [](int64_t bytes, const char* cause) {
      throw Error(
          "The {} of weights that this host's ranks share cannot be pinned for the GPU: {}. Free host "
          "memory, "
          "raise the container's memory limit, or choose another parallel.schedule.",
          format_bytes(bytes), cause);
    });
  }

  std::unique_ptr<Stream> create_stream(StreamKind kind) override {
    return std::make_unique<CudaStream>(gpu_, failure_, kind, attention_);
  }

  std::unique_ptr<Event> create_event(Timing timing) override {
    return std::make_unique<CudaEvent>(gpu_, failure_, timing);
  }

  int64_t scratch_bytes(const Op& op) override {
    make_current(gpu_);
    return dequantized_bytes(op) + std::visit([&](const auto& each) { return scratch_bytes_of(each); }, op);
  }

  std::string prepare(const Op& op) override {
    make_current(gpu_);
    if (const auto* forward = std::get_if<ops::Attention>(&op)) return attention_.prepare(*forward);
    if (const auto* backward = std::get_if<ops::AttentionBackward>(&op)) return attention_.prepare(*backward);
    return {};
  }

  std::string describe_attention(const ops::AttentionShape& shape, DType dtype) override {
    make_current(gpu_);
    return attention_.describe(shape, dtype);
  }

  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return connect_with_nccl(*this, gpu_, failure_, std::move(group), NcclMode::non_blocking);
  }

  std::unique_ptr<Communicator> connect_for_many_calls(std::unique_ptr<RankGroup> group) override {
    return connect_with_nccl(*this, gpu_, failure_, std::move(group), NcclMode::blocking);
  }

 private:
  NotPinned notice_once() {
    return [this](int64_t bytes, const char* cause) {
      if (reporter_ == nullptr || told_of_pinning_.exchange(true)) return;
      reporter_->notice(
          fmt::format("{} of host memory cannot be pinned in full for the GPU: {}. The job goes on with "
                      "slower transfers. For full speed, free host memory, raise the container's memory "
                      "limit, or lower memory.host.",
                      format_bytes(bytes), cause));
    };
  }

  template <typename EachOp>
  int64_t scratch_bytes_of(const EachOp& op) {
    if constexpr (requires { attention_.scratch_bytes(op); }) return attention_.scratch_bytes(op);
    if constexpr (requires { cuda::scratch_bytes(op, gpu_); }) return cuda::scratch_bytes(op, gpu_);
    return 0;
  }

  Gpu gpu_;
  Failure failure_;
  AttentionKernels attention_;
  DeviceInfo info_;
  Reporter* reporter_;
  std::atomic<bool> told_of_pinning_ = false;
};

DriverReport ask_driver() {
  DriverReport report;
  report.status = cudaGetDeviceCount(&report.gpus);
  report.status_text = cudaGetErrorString(report.status);
  cudaDriverGetVersion(&report.driver_version);
  forget_last_error();
  return report;
}

void preload_kernels(const Gpu& gpu) {
  preload_convolution();
  preload_cross_entropy();
  preload_cached_attention();
  preload_dequantize();
  preload_elementwise();
  preload_embedding();
  preload_fp8();
  preload_gated_delta();
  preload_lora();
  preload_norm();
  preload_plain_products();
  preload_router();
  preload_row_passes();
  preload_sort_routes();
  preload_sums();
  preload_tensor_products(gpu);
  preload_transport();
  preload_weights();
  preload_adamw8();
}

// An InputError says why no GPU can be used.
std::unique_ptr<Device> open_device(const CudaOptions& options) {
  const int ordinal = choose_gpu(ask_driver(), options.local_rank);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  Gpu gpu{ordinal, properties.major * 10 + properties.minor, properties.multiProcessorCount,
          options.fuses_products};
#ifdef STRATA_WITH_HOPPER
  gpu.has_hopper_kernels = gpu.architecture == 90;
#endif
  gpu.uses_wgmma = gpu.has_hopper_kernels && options.attention != CudaAttention::portable;
  require_supported_gpu(properties.name, gpu.architecture);

  if (const cudaError_t status = cudaSetDevice(ordinal); status != cudaSuccess) {
    forget_last_error();
    throw InputError(
        "GPU {} ({}) cannot be opened: {}. Check with nvidia-smi whether another program holds it.", ordinal,
        std::string_view(properties.name), cudaGetErrorString(status));
  }
  require_kernels_for_gpu(properties.name, gpu.architecture, try_loading_a_kernel());
  preload_kernels(gpu);
  hopper::preload_gated_product(gpu);
  return std::make_unique<CudaDevice>(gpu, properties.name, options);
}

}  // namespace
}  // namespace strata::cuda

extern "C" __attribute__((visibility("default"))) const strata::CudaPlugin* STRATA_CUDA_ENTRY_POINT() {
  static constexpr strata::CudaPlugin plugin{.open_device = strata::cuda::open_device};
  return &plugin;
}
