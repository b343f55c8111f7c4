#pragma once

// A warp's product of two 16 x 16 squares of bf16 in shared memory, on the tensor cores of sm_80 and later.
// NVIDIA's PTX manual describes the two instructions, ldmatrix and mma.m16n8k16.

#include "core/cuda/geometry.h"
#include "core/cuda/pack.cuh"

namespace strata::cuda {

// Its rows start on 16-byte boundaries.
struct Square {
  static constexpr int kSide = 16;

  const Bf16* start;
  int stride;

  __device__ const Bf16* at(int row, int column) const { return start + row * stride + column; }
};

// 16 x 16 sums. Each lane holds four pairs of neighbours.
struct WarpSums {
  static constexpr int kPairs = 4;

  Floats<2> pairs[kPairs];

  __device__ static int row_of(int pair) { return lane() / 4 + pair % 2 * 8; }
  __device__ static int column_of(int pair) { return lane() % 4 * 2 + pair / 2 * 8; }

  // Adds a b if kDepthInRows, and else a b^T. Every lane of the warp calls this.
  template <bool kDepthInRows>
  __device__ __forceinline__ void add_product(const Square& a, const Square& b) {
#ifdef __CUDA_ARCH__
    uint32_t left[4], right[4];
    load_quarters<false>(down_first(a, lane()), left);
    load_quarters<kDepthInRows>(kDepthInRows ? down_first(b, lane()) : across_first(b, lane()), right);
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(pairs[i][0]), "+f"(pairs[i][1]), "+f"(pairs[i + 1][0]), "+f"(pairs[i + 1][1])
          : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[i]), "r"(right[i + 1]));
    }
#else
    // What those instructions make of the same addresses. Lanes 8 q to 8 q + 7 name the rows of quarter q.
    for (int pair = 0; pair < kPairs; ++pair) {
      const int column = column_of(pair) % 8;
      for (int half = 0; half < 2; ++half) {  // of the depth
        const Floats<8> left = load<8>(down_first(a, 16 * half + row_of(pair)));
        const int first_lane = 8 * (pair / 2 * 2 + half);
        for (int i = 0; i < 2; ++i) {
          for (int k = 0; k < 8; ++k) {
            const Bf16 right = kDepthInRows ? down_first(b, first_lane + k)[column + i]
                                            : across_first(b, first_lane + column + i)[k];
            pairs[pair][i] += left[k] * static_cast<float>(right);
          }
        }
      }
    }
#endif
  }

 private:
  __device__ static int lane() {
    return static_cast<int>(threadIdx.x) % kWarpSize;
  }

  // The row of an 8 x 8 quarter that a lane names, in the two orders of the quarters.
  __device__ static const Bf16* down_first(const Square& square, int lane) {
    return square.at(lane % 16, lane / 16 * 8);
  }
  __device__ static const Bf16* across_first(const Square& square, int lane) {
    return square.at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  }

#ifdef __CUDA_ARCH__
  template <bool kTransposed>
  __device__ __forceinline__ static void load_quarters(const Bf16* row, uint32_t (&words)[4]) {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    }
  }
#endif
};

}  // namespace strata::cuda
