#pragma once

// The instructions that feed and drive the tensor cores of sm_80 and later. The emulator has a twin of each.
// PTX's manual gives their layouts under "Warp Level Matrix Multiply-Accumulate Instructions".

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace strata::cuda {

#ifdef __CUDACC__

// The block's Geometry::shared_bytes.
__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

__device__ __forceinline__ unsigned shared_offset(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

// Starts copying 16 bytes from global to shared memory. Unless `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void start_copy(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_offset(shared)), "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Makes a group, which may be empty, of the copies that this thread has started since its last group.
__device__ __forceinline__ void group_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// As finish_copies, for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void finish_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The warp loads four 8 x 8 matrices of bf16. Lane l gives the address of row l % 8 of matrix l / 8. Of each
// matrix, or of its transpose, it gets the two elements of row l / 4 from column 2 (l % 4) on.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&pairs)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_offset(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_offset(row))
                 : "memory");
  }
}

// The warp's c [16, 8] += a [16, 16] b [16, 8]. `a` is its quarters as load_matrices gives them, the left two
// first, and b0 and b1 are the halves of b's transpose. `upper` and `lower` point at the lane's two elements
// of each half of c.
__device__ __forceinline__ void multiply_add(float* upper, float* lower, const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#else

using emulator::dynamic_shared_memory;
using emulator::finish_copies;
using emulator::finish_copy_groups;
using emulator::group_copies;
using emulator::load_matrices;
using emulator::multiply_add;
using emulator::start_copy;

#endif

}  // namespace strata::cuda
