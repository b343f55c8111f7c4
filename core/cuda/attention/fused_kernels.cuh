#pragma once

// The fused attention's three kernels for one size of head, with what it takes to launch them.

#include <span>

#include "core/cuda/attention/fused_backward.cuh"
#include "core/cuda/attention/fused_forward.cuh"

namespace strata::cuda::fused {

constexpr int kMostRows = 128;  // of any block. QueryTerms are padded to it, so tiles read within them

template <typename... Parameters>
struct Kernel {
  void (*function)(Parameters...);
  int rows, threads;
  size_t shared_bytes;

  Geometry blocks_for(int64_t tokens, int64_t heads) const {
    return {grid_of(divide_up(tokens, rows) * heads), dim3(threads), shared_bytes};
  }
};

struct Kernels {
  using In = View<const Bf16>;
  using Out = View<Bf16>;
  using Offsets = View<const int32_t>;

  int key_size, value_size;
  Kernel<In, In, In, In, Offsets, Shape, Out, View<float>> forward_pass;
  Kernel<In, In, In, In, View<const QueryTerms>, Offsets, Shape, Out> queries;
  Kernel<In, In, In, In, View<const QueryTerms>, Offsets, Shape, int, Out, Out, View<float>, View<float>>
      keys;
};

template <typename Forward, typename Queries, typename Keys>
constexpr Kernels kernels_of() {
  static_assert(kMostRows % Queries::kRows == 0 && kMostRows % Keys::kStep == 0);
  return {Forward::kKeySize,
          Forward::kValueSize,
          {forward<Forward>, Forward::kRows, Forward::kThreads, sizeof(ForwardShared<Forward>)},
          {backward_queries<Queries>, Queries::kRows, Queries::kThreads, sizeof(QueriesShared<Queries>)},
          {backward_keys<Keys>, Keys::kRows, Keys::kThreads, sizeof(KeysShared<Keys>)}};
}

// Those of hopper/attention.cu, by rising size.
#ifdef STRATA_WITH_HOPPER
std::span<const Kernels> hopper_kernels();
#else
inline std::span<const Kernels> hopper_kernels() {
  return {};
}
#endif

}  // namespace strata::cuda::fused
