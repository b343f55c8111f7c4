#pragma once

// WarpProducts on wgmma, which takes the same tiles and fragments. The four warps of a warpgroup make each
// call together, for a tile's 64 rows.

#include "core/cuda/hopper/instructions.cuh"
#include "core/cuda/warp_products.cuh"

namespace strata::cuda::hopper {

class WarpgroupProducts {
 public:
  static constexpr bool kWarpsWorkAlone = false;

  __device__ static void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // An operand's description counts its address in packs.
  template <int kColumns, int kDepth>
  __device__ __forceinline__ static void add_with_transpose(Fragment<16, kColumns>& c,
                                                            SharedTile<64, kDepth>& a, int /*first_row*/,
                                                            SharedTile<kColumns, kDepth>& b) {
    const uint64_t left = describe_operand(&a), right = describe_operand(&b);
    begin(c);
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      const int panel = k / kPanelColumns, pack = k % kPanelColumns / kBf16Pack;
      multiply(c, left + panel * 64 * kPanelPacks + pack, right + panel * kColumns * kPanelPacks + pack);
    }
    finish(c);
  }

  template <int kColumns, int kDepth, int kTileColumns>
  __device__ __forceinline__ static void add(Fragment<16, kColumns>& c, RoundedFragment<16, kDepth> a,
                                             SharedTile<kDepth, kTileColumns>& b, int first_column) {
    const uint64_t right = describe_operand(&b.panels[first_column / kPanelColumns]);
#pragma unroll
    for (int k = 0; k < kDepth / 8; ++k)
      asm volatile("" : "+r"(a.pairs[0][k]), "+r"(a.pairs[1][k])::"memory");
    begin(c);
#pragma unroll
    for (int k = 0; k < kDepth / 8; k += 2) {
      const uint32_t left[4] = {a.pairs[0][k], a.pairs[1][k], a.pairs[0][k + 1], a.pairs[1][k + 1]};
#pragma unroll
      for (int panel = 0; panel < kColumns / kPanelColumns; ++panel)
        multiply(c, panel * kPanelColumns / 4, left, right + (panel * kDepth + 8 * k) * kPanelPacks);
    }
    finish(c);
  }

 private:
  // Keeps the compiler from moving a use of the sums across this point.
  template <typename Result>
  __device__ __forceinline__ static void pin(Result& c) {
    c.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
  }

  template <typename Result>
  __device__ __forceinline__ static void begin(Result& c) {
    pin(c);
    begin_products();
  }

  template <typename Result>
  __device__ __forceinline__ static void finish(Result& c) {
    finish_products();
    pin(c);
  }

  // A lane's sums in so many columns, from own[.][j] on, in the instruction's order.
#define STRATA_8(j) "+f"(c.own[0][j]), "+f"(c.own[0][(j) + 1]), "+f"(c.own[1][j]), "+f"(c.own[1][(j) + 1])
#define STRATA_32(j) STRATA_8(j), STRATA_8((j) + 2), STRATA_8((j) + 4), STRATA_8((j) + 6)
#define STRATA_64(j) STRATA_32(j), STRATA_32((j) + 8)
#define STRATA_SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define STRATA_SUMS_64 \
  STRATA_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define STRATA_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" STRATA_SUMS_##n "}, "

  // c += a b^T, with a depth of 16.
  __device__ __forceinline__ static void multiply(Fragment<16, 32>& c, uint64_t a, uint64_t b) {
    asm volatile(STRATA_WGMMA(32) "%16, %17, 1, 1, 1, 0, 0;" : STRATA_32(0) : "l"(a), "l"(b));
  }
  __device__ __forceinline__ static void multiply(Fragment<16, 64>& c, uint64_t a, uint64_t b) {
    asm volatile(STRATA_WGMMA(64) "%32, %33, 1, 1, 1, 0, 0;" : STRATA_64(0) : "l"(a), "l"(b));
  }

  // 64 columns of c += a b, from own[.][j] on.
  template <typename Result>
  __device__ __forceinline__ static void multiply(Result& c, int j, const uint32_t (&a)[4], uint64_t b) {
    asm volatile(STRATA_WGMMA(64) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : STRATA_64(j)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
#undef STRATA_8
#undef STRATA_32
#undef STRATA_64
#undef STRATA_SUMS_32
#undef STRATA_SUMS_64
#undef STRATA_WGMMA
};

}  // namespace strata::cuda::hopper
