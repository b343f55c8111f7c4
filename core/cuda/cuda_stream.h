#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>
#include <span>

#include "core/cuda/attention/attention.h"
#include "core/cuda/blas.h"
#include "core/cuda/check.h"
#include "core/cuda/context.h"
#include "core/cuda/failure.h"
#include "core/device.h"

namespace strata::cuda {

// Each thread has a current GPU of its own, so every call from outside starts with this.
inline void make_current(const Gpu& gpu) {
  check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const Gpu& gpu, const Failure& failure, Timing timing);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  cudaEvent_t handle() const { return handle_; }

  void synchronize() override;
  double seconds_since(const Event& earlier) const override;

 private:
  Gpu gpu_;
  const Failure& failure_;
  cudaEvent_t handle_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(const Gpu& gpu, const Failure& failure, StreamKind kind, AttentionKernels& attention);

  cudaStream_t handle() const { return handle_.get(); }

  void launch(const Op& op) override;
  void launch_pair(const Op& first, const Op& second) override;
  void launch_adapted_pair(const Op& product, const ops::LoraExpand& adapters, const Op& activation) override;
  bool fuses_adapted_pairs() const override;
  void set_scratch(std::span<std::byte> scratch) override { scratch_ = scratch; }
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override;
  void record(Event& event) override;
  void wait(const Event& event) override;
  void synchronize() override;

 private:
  struct FinishAndDestroy {
    void operator()(cudaStream_t stream) const;
  };

  // If `op` has a quantized weight, this expands it and calls launch_plain(the plain op), which has the rest
  // of the scratch. False, with nothing queued, for other ops.
  template <typename Launch>
  bool launch_dequantized(const Op& op, const Launch& launch_plain);

  Gpu gpu_;
  AttentionKernels& attention_;
  CudaEvent end_;             // waiting on an event sleeps, where waiting on the stream would spin
  std::optional<Blas> blas_;  // compute streams only
  std::unique_ptr<CUstream_st, FinishAndDestroy> handle_;  // last, so that its work ends before the rest goes
  std::span<std::byte> scratch_;
};

}  // namespace strata::cuda
