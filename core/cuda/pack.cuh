#pragma once

// Kernels move memory in packs of N neighbouring elements, and compute on them as floats. N fills 16 bytes
// where the operands' alignment allows, and is 1 elsewhere.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "core/tensor.h"

namespace strata::cuda {

using Bf16 = __nv_bfloat16;

constexpr int kPackBytes = 16;

template <int N>
struct Floats {
  float values[N];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }

  __device__ void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
  }
};

// N elements as they lie in memory. Two bf16 values share a word, and so a register.
template <typename T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  static constexpr bool kPaired = std::is_same_v<T, Bf16> && N > 1;

  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];
};

template <typename T, int N>
__device__ __forceinline__ Floats<N> unpack(const Pack<T, N>& pack) {
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (Pack<T, N>::kPaired) {
      floats[i] = __uint_as_float(i % 2 == 0 ? pack.words[i / 2] << 16 : pack.words[i / 2] & 0xffff0000U);
    } else {
      floats[i] = static_cast<float>(pack.words[i]);
    }
  }
  return floats;
}

// Rounds to nearest, ties to even.
template <typename T, int N>
__device__ __forceinline__ Pack<T, N> pack_as(const Floats<N>& floats) {
  Pack<T, N> pack;
  if constexpr (Pack<T, N>::kPaired) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(floats[i], floats[i + 1]);
      pack.words[i / 2] = pair.x | static_cast<uint32_t>(pair.y) << 16;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack.words[i] = static_cast<T>(floats[i]);
  }
  return pack;
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> filled_pack(float value) {
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N; ++i) floats[i] = value;
  return pack_as<T>(floats);
}

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T>
__device__ __forceinline__ Floats<N> load(const T* from) {
  return unpack(load_pack<N>(from));
}

// `to` lies in global memory.
template <int N, typename T>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  // nvcc often splits a plain assignment into four 4-byte stores. This is the same store, kept whole.
  if constexpr (sizeof pack >= kPackBytes) {
    uint4 parts[sizeof pack / kPackBytes];
    memcpy(parts, &pack, sizeof pack);
#pragma unroll
    for (unsigned i = 0; i < sizeof pack / kPackBytes; ++i)
      __stwb(reinterpret_cast<uint4*>(to) + i, parts[i]);
    return;
  }
#endif
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <int N, typename T>
__device__ __forceinline__ void store(T* to, const Floats<N>& floats) {
  store_pack(to, pack_as<T>(floats));
}

// Adds the packs fetch(first), fetch(first + step), ... to `sum` in order, with several loads in flight.
template <int N, typename Fetch>
__device__ __forceinline__ void add_packs(Floats<N>& sum, int64_t first, int64_t end, int64_t step,
                                          const Fetch& fetch) {
  constexpr int in_flight = 4;
  for (int64_t at = first; at < end; at += in_flight * step) {
    decltype(fetch(at)) packs[in_flight] = {};
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (at + i * step < end) packs[i] = fetch(at + i * step);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) sum += unpack(packs[i]);
  }
}

// The elements of a full pack.
constexpr int64_t pack_width(DType dtype) {
  return kPackBytes / size_of(dtype);
}

// Whether each row of each tensor starts on a 16-byte boundary. A tensor that is left out does.
template <typename... Tensors>
bool rows_aligned(const Tensors&... tensors) {
  const auto aligned = [](const ConstTensor& tensor) {
    const int64_t step = tensor.rows > 1 ? tensor.stride * size_of(tensor.dtype) : 0;
    return tensor.empty() || (reinterpret_cast<uintptr_t>(tensor.data) | step) % kPackBytes == 0;
  };
  return (aligned(tensors) && ...);
}

// Names one instance of a kernel template: its element type and pack width.
template <typename T, int N>
struct Access {};

// Calls `action` with the Access for `dtype`: in full packs, or one element at a time.
template <typename Action>
void with_access(DType dtype, bool packed, const Action& action) {
  STRATA_CHECK(dtype == DType::f32 || dtype == DType::bf16);
  if (dtype == DType::f32) return packed ? action(Access<float, 4>{}) : action(Access<float, 1>{});
  return packed ? action(Access<Bf16, 8>{}) : action(Access<Bf16, 1>{});
}

template <typename Action>
void with_element(DType dtype, const Action& action) {
  STRATA_CHECK(dtype == DType::f32 || dtype == DType::bf16);
  return dtype == DType::f32 ? action(Access<float, 1>{}) : action(Access<Bf16, 1>{});
}

template <typename Action>
void for_each_access(const Action& action) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const bool packed : {false, true}) with_access(dtype, packed, action);
  }
}

}  // namespace strata::cuda
