#pragma once

// Included before each .cu file: the part of CUDA C++ that NVIDIA's headers leave to nvcc.

// One block runs at a time, so one copy serves. NVIDIA's headers keep this definition; theirs is empty, which
// would give each thread its own array.
#define __shared__ thread_local
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <concepts>
#include <tuple>
#include <type_traits>
#include <utility>

#include "core/cuda/view.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/kernel.h"
#include "tests/emulator/tensor_cores.h"

// The emulator changes these between threads. To each thread they are constant.
extern const uint3 threadIdx asm("strata_emulator_thread_index");
extern const uint3 blockIdx asm("strata_emulator_block_index");
extern const uint3 blockDim asm("strata_emulator_block_size");
extern const uint3 gridDim asm("strata_emulator_grid_size");
constexpr int warpSize = 32;

namespace strata::emulator {

template <typename T>
void bind_argument(cuda::View<T>& view, Launch& launch) {
  if (view.data == nullptr) return;
  constexpr int64_t size = sizeof(T);
  launch.views.push_back(
      Access::matrix(view.data, view.rows, view.columns * size, view.stride * size, !std::is_const_v<T>));
  view.data = reinterpret_cast<T*>(backing(view.data));
}

template <typename T>
void bind_argument([[maybe_unused]] T& argument, [[maybe_unused]] Launch& launch) {
  static_assert(!std::is_pointer_v<T>, "Kernels receive memory only as View arguments.");
  if constexpr (requires { argument.views(); })
    std::apply([&](auto&... members) { (bind_argument(members, launch), ...); }, argument.views());
}

template <typename Closure>
[[gnu::no_sanitize("thread")]] void run_closure(const void* closure) {
  (*static_cast<const Closure*>(closure))();
}

template <typename... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            cudaStream_t stream, std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "Arguments are copied as bytes.");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "A kernel takes at most 4 KiB of arguments.");
  Launch launch{.name = name,
                .grid = grid,
                .block = block,
                .shared_bytes = shared_bytes,
                .kernel = reinterpret_cast<const void*>(kernel),
                .module = this_module};
  (bind_argument(arguments, launch), ...);
  const auto closure = [=]() __attribute__((no_sanitize("thread"))) {
    kernel(arguments...);
  };
  const auto* bytes = reinterpret_cast<const std::byte*>(&closure);
  launch.parameters.assign(bytes, bytes + sizeof closure);
  launch.run_thread = run_closure<decltype(closure)>;
  enqueue_kernel(stream, std::move(launch));
}

template <typename T>
T shuffle(unsigned mask, T value, int source) {
  using Bits =
      std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;
  return std::bit_cast<T>(
      static_cast<Bits>(meet_warp(WarpCall::shuffle, mask, std::bit_cast<Bits>(value), source)));
}

}  // namespace strata::emulator

inline void __syncthreads(int line = __builtin_LINE()) {
  strata::emulator::block_barrier(line);
}

inline void __syncwarp(unsigned mask = 0xffffffffU) {
  strata::emulator::meet_warp(strata::emulator::WarpCall::barrier, mask, 0, 0);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return strata::emulator::meet_warp(strata::emulator::WarpCall::ballot, mask, predicate != 0, 0);
}

inline int __any_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, predicate) != 0;
}

inline int __all_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, !predicate) == 0;
}

// `width` cuts the warp into segments. A lane whose source lies beyond its segment keeps its own value.
template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  const int lane = strata::emulator::lane_index();
  return strata::emulator::shuffle(mask, value, (lane & -width) | (source & (width - 1)));
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int lane = strata::emulator::lane_index();
  return strata::emulator::shuffle(mask, value, (lane ^ bits) <= (lane | (width - 1)) ? lane ^ bits : lane);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = strata::emulator::lane_index();
  return strata::emulator::shuffle(mask, value, (lane & (width - 1)) + delta < width ? lane + delta : lane);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = strata::emulator::lane_index();
  return strata::emulator::shuffle(mask, value, (lane & (width - 1)) >= delta ? lane - delta : lane);
}

// For counters only. One thread runs at a time, and this access is not checked.
[[gnu::no_sanitize("thread"), gnu::noinline]] inline unsigned atomicInc(unsigned* counter, unsigned last) {
  const unsigned before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

// Macros, because the C library declares some of these names. The build does not contract a * b + c.
#define __expf(x) std::exp(float(x))
#define __logf(x) std::log(float(x))
#define rsqrtf(x) (1 / std::sqrt(float(x)))
#define __fsqrt_rn(x) std::sqrt(float(x))
#define __fadd_rn(a, b) (float(a) + float(b))
#define __fsub_rn(a, b) (float(a) - float(b))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __fdiv_rn(a, b) (float(a) / float(b))
#define __fdividef(a, b) (float(a) / float(b))
#define __float_as_uint(x) std::bit_cast<unsigned>(float(x))
#define __uint_as_float(x) std::bit_cast<float>(unsigned(x))
#define __popc(x) __builtin_popcount(x)
#define __ffs(x) __builtin_ffs(x)
#define __trap() strata::emulator::trap(cudaErrorLaunchFailure, "a trap", __FILE__, __LINE__)

template <std::integral A, std::integral B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return b < a ? b : a;
}

template <std::integral A, std::integral B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}
