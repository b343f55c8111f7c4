#pragma once

// Small kernels for the emulator's own tests. Each is correct unless it is given a flaw.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/cuda/view.h"

namespace strata::emulator {

enum class Flaw : uint8_t {
  none,
  // reverse_rows
  no_barrier_before_read,
  no_barrier_before_reuse,
  shuffle_for_barrier,
  divergent_barrier,
  exit_before_barrier,
  unwritten_shared,
  shared_overrun,
  // sum_rows
  exit_before_shuffle,
  unmasked_lane,
  // copy_rows
  write_past_row,
  read_before_start,
  write_to_input,
  index_in_32_bits,
  // subtract_from_rows
  no_barrier_before_overwrite,
  // load_through_shared
  no_barrier_after_copy,
  copy_not_awaited,
  group_still_pending,
  bank_conflict,
  too_little_shared,
  shared_not_granted,
  too_much_shared,
};

using Input = cuda::View<const float>;
using Output = cuda::View<float>;

// Through shared memory, one block for all rows and a thread for each of at most 64 columns.
void reverse_rows(cudaStream_t stream, Input x, Output y, Flaw flaw);

// x: [rows, 32], y: [rows, 1]. A warp for each row.
void sum_rows(cudaStream_t stream, Input x, Output y, Flaw flaw);

// Four columns at a time, a block for each row.
void copy_rows(cudaStream_t stream, Input x, Output y, Flaw flaw);

// first: [rows, 1], which may lie in y. A block for each row.
void subtract_from_rows(cudaStream_t stream, Input first, Output y, Flaw flaw);

// y: [32, 5]. For each lane, in segments of 8: the lane that it gets from a shuffle by index 3, up 2, down 2
// and xor 5; then the low half of a ballot on multiples of 3.
void probe_warp(cudaStream_t stream, Output y);

// rows: [32, 4], copied to shared memory but for the last. y: [32, 8], each lane's words of their four
// matrices, and then of the transposes.
void load_through_shared(cudaStream_t stream, Input rows, Output y, Flaw flaw);

// factors: [32, 6], each lane's words of a and b. c: [32, 4].
void multiply_once(cudaStream_t stream, Input factors, Output c);

// y: [1, threads + 1], whose first element counts. Each thread of the grid appends its number.
void log_order(cudaStream_t stream, dim3 grid, dim3 block, Output y);

}  // namespace strata::emulator
