#pragma once

// The instructions of sm_90a that C++ cannot name. Each is described under that name in NVIDIA's PTX manual.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace strata::cuda::hopper {

constexpr int kWarpgroupThreads = 128;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Every thread of the cluster calls this, after which all of its barriers may be used.
__device__ __forceinline__ void publish_barriers() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

// Lies in shared memory. A phase ends when all arrivals have been made and all expected bytes have come.
class Barrier {
 public:
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ void arrive_in(unsigned block) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  // Arrives at the twin too, whose phase then ends only once `value` has reached the twin of `place`.
  __device__ void send_to(unsigned block, int& place, int value) {
    asm volatile(
        "{ .reg .b32 twin, place;\n"
        "mapa.shared::cluster.u32 twin, %0, %2;\n"
        "mapa.shared::cluster.u32 place, %1, %2;\n"
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [twin], 4;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %3, [twin]; }" ::"r"(
            address()),
        "r"(shared_address(&place)), "r"(block), "r"(value)
        : "memory");
  }

  // Waits for the end of the current or the last phase, whichever has this parity. Phases count from 0, and a
  // new barrier has just ended one of parity 1.
  __device__ void wait(unsigned parity) {
    unsigned ended = 0;
    while (ended == 0) {
      asm volatile(
          "{ .reg .pred p;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(parity)
          : "memory");
    }
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Starts to copy the box at (row, column) of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void copy_box(const CUtensorMap& matrix, int row, int column, void* to,
                                         Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&matrix), "r"(column), "r"(row), "r"(arrived.address())
      : "memory");
}

// The same, to the same place in both blocks of a cluster of two.
__device__ __forceinline__ void copy_box_to_both(const CUtensorMap& matrix, int row, int column, void* to,
                                                 Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&matrix), "r"(column), "r"(row), "r"(arrived.address()), "h"(uint16_t{0b11})
      : "memory");
}

// Tells the tensor cores of an operand that lies in swizzled boxes of 64 x 64 bf16 values, one after another.
__device__ __forceinline__ uint64_t describe_operand(const void* start) {
  constexpr uint64_t box_bytes = 8192, eight_rows_bytes = 1024, swizzle_128_bytes = 1;
  return (shared_address(start) & 0x3ffff) >> 4 | box_bytes >> 4 << 16 | eight_rows_bytes >> 4 << 32 |
         swizzle_128_bytes << 62;
}

// A warpgroup's products stand between these two. The second waits for them.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void finish_products() {
  asm volatile(
      "wgmma.commit_group.sync.aligned;\n"
      "wgmma.wait_group.sync.aligned 0;" ::
          : "memory");
}

// A warpgroup's 64 x 256 sums. Thread t holds, as values[4 * i + 2 * j + k], the one in row
// t / 32 * 16 + t % 32 / 4 + 8 * j and column 8 * i + t % 4 * 2 + k.
struct Sums {
  float values[128];

  __device__ void begin() {
    pin();
    begin_products();
  }

  // Starts sums (+)= a b. b lies as [16, 256] if kDepthInRows, and else as [256, 16]; a as [16, 64] or
  // as [64, 16].
  template <bool kDepthInRows, bool kADepthInRows = false>
  __device__ void multiply(uint64_t a, uint64_t b, bool accumulate) {
#define STRATA_4(i) "+f"(values[i]), "+f"(values[(i) + 1]), "+f"(values[(i) + 2]), "+f"(values[(i) + 3])
#define STRATA_16(i) STRATA_4(i), STRATA_4((i) + 4), STRATA_4((i) + 8), STRATA_4((i) + 12)
#define STRATA_64(i) STRATA_16(i), STRATA_16((i) + 16), STRATA_16((i) + 32), STRATA_16((i) + 48)
    asm volatile(
        "{ .reg .pred p;\n"
        "setp.ne.b32 p, %130, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, %128, %129, p, 1, 1, %132, %131; }"
        : STRATA_64(0), STRATA_64(64)
        : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kDepthInRows}), "n"(int{kADepthInRows}));
#undef STRATA_64
#undef STRATA_16
#undef STRATA_4
  }

  // Waits for the products since `begin`.
  __device__ void finish() {
    finish_products();
    pin();
  }

  // In the place of `finish`, this waits only for the products before the latest `begin`.
  __device__ static void finish_earlier() {
    asm volatile(
        "wgmma.commit_group.sync.aligned;\n"
        "wgmma.wait_group.sync.aligned 1;" ::
            : "memory");
  }

  // Waits for those that `finish_earlier` has left.
  __device__ void finish_rest() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

 private:
  // Keeps the compiler from moving a use of the sums across this point.
  __device__ void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

}  // namespace strata::cuda::hopper
