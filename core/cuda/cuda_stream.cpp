#include "core/cuda/cuda_stream.h"

#include <algorithm>
#include <variant>

#include "core/cuda/arenas.h"
#include "core/cuda/experts/experts.h"
#include "core/cuda/hopper/gated_product.h"
#include "core/cuda/kernels/dequantize.h"
#include "core/cuda/kernels/kernels.h"

namespace strata::cuda {

CudaEvent::CudaEvent(const Gpu& gpu, const Failure& failure, Timing timing) : gpu_(gpu), failure_(failure) {
  make_current(gpu_);
  const unsigned flags = cudaEventBlockingSync | (timing == Timing::timed ? 0U : cudaEventDisableTiming);
  check(cudaEventCreateWithFlags(&handle_, flags), "cudaEventCreateWithFlags");
}

CudaEvent::~CudaEvent() {
  cudaEventDestroy(handle_);
}

void CudaEvent::synchronize() {
  make_current(gpu_);
  check(cudaEventSynchronize(handle_), "work on the GPU");
  failure_.throw_if_happened();
}

double CudaEvent::seconds_since(const Event& earlier) const {
  make_current(gpu_);
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).handle_, handle_),
        "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

void CudaStream::FinishAndDestroy::operator()(cudaStream_t stream) const {
  cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
}

CudaStream::CudaStream(const Gpu& gpu, const Failure& failure, StreamKind kind, AttentionKernels& attention)
    : gpu_(gpu), attention_(attention), end_(gpu, failure, Timing::untimed) {
  // A collective holds up other ranks until it starts, so its blocks go ahead of those of compute. The
  // compute stream has collectives too, which go ahead of the kernels that run beside them.
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  const bool computes = kind == StreamKind::compute || kind == StreamKind::side_compute;
  const int priority = kind == StreamKind::compute ? (lowest + highest) / 2 : computes ? lowest : highest;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
        "cudaStreamCreateWithPriority");
  handle_.reset(stream);
  if (computes) blas_.emplace(stream);
}

template <typename Launch>
bool CudaStream::launch_dequantized(const Op& op, const Launch& launch_plain) {
  const int64_t bytes = dequantized_bytes(op);
  if (bytes == 0) return false;
  STRATA_CHECK(bytes <= std::ssize(scratch_));
  const Op plain = dequantize(op, {gpu_, handle(), *blas_, scratch_});
  struct Restore {
    std::span<std::byte>& scratch;
    std::span<std::byte> whole;
    ~Restore() { scratch = whole; }
  } const restore{scratch_, scratch_};
  scratch_ = scratch_.subspan(bytes);
  launch_plain(plain);
  return true;
}

void CudaStream::launch(const Op& op) {
  make_current(gpu_);
  if (launch_dequantized(op, [&](const Op& plain) { launch(plain); })) return;
  const auto context = [&] {
    STRATA_CHECK(blas_.has_value());
    return LaunchContext{gpu_, handle(), *blas_, scratch_};
  };
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { run_on(handle(), each); }) {
          run_on(handle(), each);
        } else if constexpr (requires { attention_.launch(each, context()); }) {
          attention_.launch(each, context());
        } else {
          run(each, context());
        }
      },
      op);
}

void CudaStream::launch_pair(const Op& first, const Op& second) {
  STRATA_CHECK(blas_.has_value());
  make_current(gpu_);
  if (launch_dequantized(first, [&](const Op& plain) { launch_pair(plain, second); })) return;
  const LaunchContext context{gpu_, handle(), *blas_, scratch_};
  if (launch_norm_with_rope(first, second, context) || launch_lora_pair(first, second, context) ||
      launch_expert_pair(first, second, context) || hopper::launch_gated_product(first, {}, second, context))
    return;
  if (launch_norm_with_maxima(first, second, context) ||
      launch_activation_with_maxima(first, second, context))
    return;
  Stream::launch_pair(first, second);
}

void CudaStream::launch_adapted_pair(const Op& product, const ops::LoraExpand& adapters,
                                     const Op& activation) {
  STRATA_CHECK(blas_.has_value());
  make_current(gpu_);
  if (launch_dequantized(product, [&](const Op& plain) { launch_adapted_pair(plain, adapters, activation); }))
    return;
  if (hopper::launch_gated_product(product, adapters, activation, {gpu_, handle(), *blas_, scratch_})) return;
  Stream::launch_adapted_pair(product, adapters, activation);
}

bool CudaStream::fuses_adapted_pairs() const {
  return gpu_.fuses_products && gpu_.has_hopper_kernels;  // see hopper/gated_product.h
}

// Between two host arenas CUDA keeps the order, but copies before it returns.
void CudaStream::copy(const std::byte* from, std::byte* to, int64_t bytes) {
  make_current(gpu_);
  for (int64_t done = 0; done < bytes;) {
    const int64_t part =
        std::min({bytes - done, bytes_to_piece_border(from + done), bytes_to_piece_border(to + done)});
    check(cudaMemcpyAsync(to + done, from + done, part, cudaMemcpyDefault, handle()), "cudaMemcpyAsync");
    done += part;
  }
}

void CudaStream::record(Event& event) {
  make_current(gpu_);
  check(cudaEventRecord(static_cast<CudaEvent&>(event).handle(), handle()), "cudaEventRecord");
}

void CudaStream::wait(const Event& event) {
  make_current(gpu_);
  check(cudaStreamWaitEvent(handle(), static_cast<const CudaEvent&>(event).handle(), 0),
        "cudaStreamWaitEvent");
}

void CudaStream::synchronize() {
  record(end_);
  end_.synchronize();
}

}  // namespace strata::cuda
