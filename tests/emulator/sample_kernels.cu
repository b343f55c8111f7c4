#include "tests/emulator/sample_kernels.h"

#include "core/cuda/launch.cuh"
#include "core/cuda/tensor_cores.cuh"

namespace strata::emulator {
namespace {

constexpr unsigned kAllLanes = 0xffffffffU;

// A template, as the real kernels are.
template <int Width>
__global__ void reverse_kernel(Input x, Output y, Flaw flaw) {
  __shared__ float staged[Width];
  const unsigned column = threadIdx.x;
  if (flaw == Flaw::exit_before_barrier && column == 5) return;
  const auto barrier = [&](int line) { blockDim.x <= 32 ? __syncwarp() : __syncthreads(line); };
  for (int64_t row = 0; row < x.rows; ++row) {
    if (flaw != Flaw::unwritten_shared) staged[column + (flaw == Flaw::shared_overrun)] = x.row(row)[column];
    if (flaw == Flaw::shuffle_for_barrier) {
      __shfl_xor_sync(kAllLanes, 0, 1);
    } else if (flaw == Flaw::divergent_barrier && column % 2 == 0) {
      __syncthreads();
    } else if (flaw != Flaw::no_barrier_before_read) {
      barrier(__LINE__);
    }
    y.row(row)[column] = staged[blockDim.x - 1 - column];
    if (flaw != Flaw::no_barrier_before_reuse) barrier(__LINE__);
  }
}

__global__ void sum_kernel(Input x, Output y, Flaw flaw) {
  if (flaw == Flaw::exit_before_shuffle && threadIdx.x >= 24) return;
  if (flaw == Flaw::unmasked_lane && threadIdx.x >= 16) return;
  const unsigned mask = flaw == Flaw::unmasked_lane ? 0xffffU : kAllLanes;
  double sum = x.row(threadIdx.y)[threadIdx.x];
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask, sum, distance);
  if (threadIdx.x == 0) *y.row(threadIdx.y) = static_cast<float>(sum);
}

__global__ void copy_kernel(Input x, Output y, Flaw flaw) {
  const float* from = x.row(blockIdx.x) - (flaw == Flaw::read_before_start ? 4 : 0);
  if (flaw == Flaw::index_in_32_bits) from = x.data + static_cast<int32_t>(blockIdx.x * x.stride);
  float* to = flaw == Flaw::write_to_input ? const_cast<float*>(from) : y.row(blockIdx.x);
  for (int64_t i = 4 * threadIdx.x; i < x.columns; i += 4 * blockDim.x) {
    *reinterpret_cast<float4*>(to + i) = *reinterpret_cast<const float4*>(from + i);
  }
  if (flaw == Flaw::write_past_row && blockIdx.x == 0 && threadIdx.x == 0) to[y.columns] = 0;
}

__global__ void subtract_kernel(Input first, Output y, Flaw flaw) {
  const float subtrahend = first.row(blockIdx.x)[0];
  if (flaw != Flaw::no_barrier_before_overwrite) __syncthreads();
  y.row(blockIdx.x)[threadIdx.x] -= subtrahend;
}

__global__ void probe_kernel(Output y) {
  const auto lane = static_cast<float>(threadIdx.x);
  float* row = y.row(threadIdx.x);
  row[0] = __shfl_sync(kAllLanes, lane, 3, 8);
  row[1] = __shfl_up_sync(kAllLanes, lane, 2, 8);
  row[2] = __shfl_down_sync(kAllLanes, lane, 2, 8);
  row[3] = __shfl_xor_sync(kAllLanes, lane, 5, 8);
  row[4] = static_cast<float>(__ballot_sync(kAllLanes, threadIdx.x % 3 == 0) & 0xffffU);
}

__global__ void load_kernel(Input rows, Output y, Flaw flaw) {
  auto* shared = static_cast<float4*>(cuda::dynamic_shared_memory());
  const unsigned lane = threadIdx.x;
  cuda::start_copy(shared + 31 - lane, rows.row(31 - lane), lane > 0);
  cuda::group_copies();
  if (flaw != Flaw::group_still_pending) cuda::group_copies();
  if (flaw != Flaw::copy_not_awaited) cuda::finish_copy_groups<1>();
  if (flaw != Flaw::no_barrier_after_copy) __syncwarp();
  uint32_t words[2][4];
  cuda::load_matrices<false>(words[0], shared + (flaw == Flaw::bank_conflict ? lane * 2 % 32 : lane));
  cuda::load_matrices<true>(words[1], shared + lane);
  for (int i = 0; i < 8; ++i) y.row(lane)[i] = __uint_as_float(words[i / 4][i % 4]);
}

__global__ void multiply_kernel(Input factors, Output c) {
  const auto word = [&](int i) { return __float_as_uint(factors.row(threadIdx.x)[i]); };
  cuda::multiply_add(c.row(threadIdx.x), c.row(threadIdx.x) + 2, {word(0), word(1), word(2), word(3)},
                     word(4), word(5));
}

// A deliberate race, so its accesses go unchecked.
[[gnu::no_sanitize("thread")]] __global__ void order_kernel(Output y) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  y.data[static_cast<int>(++y.data[0])] =
      static_cast<float>(block * blockDim.x * blockDim.y * blockDim.z + thread);
}

}  // namespace

void reverse_rows(cudaStream_t stream, Input x, Output y, Flaw flaw) {
  cuda::launch("reverse_rows", reverse_kernel<64>, {dim3(1), dim3(x.columns)}, stream, x, y, flaw);
}

void sum_rows(cudaStream_t stream, Input x, Output y, Flaw flaw) {
  cuda::launch("sum_rows", sum_kernel, {dim3(1), dim3(32, x.rows)}, stream, x, y, flaw);
}

void copy_rows(cudaStream_t stream, Input x, Output y, Flaw flaw) {
  cuda::launch("copy_rows", copy_kernel, {dim3(x.rows), dim3(32)}, stream, x, y, flaw);
}

void subtract_from_rows(cudaStream_t stream, Input first, Output y, Flaw flaw) {
  cuda::launch("subtract_from_rows", subtract_kernel, {dim3(y.rows), dim3(y.columns)}, stream, first, y,
               flaw);
}

void probe_warp(cudaStream_t stream, Output y) {
  cuda::launch("probe_warp", probe_kernel, {dim3(1), dim3(32)}, stream, y);
}

void load_through_shared(cudaStream_t stream, Input rows, Output y, Flaw flaw) {
  if (flaw == Flaw::too_much_shared) cuda::preload(load_kernel, (99 << 10) + 1);
  const size_t bytes = flaw == Flaw::too_little_shared ? 496 : flaw == Flaw::shared_not_granted ? 49153 : 512;
  cuda::launch("load_through_shared", load_kernel, {dim3(1), dim3(32), bytes}, stream, rows, y, flaw);
}

void multiply_once(cudaStream_t stream, Input factors, Output c) {
  cuda::launch("multiply_once", multiply_kernel, {dim3(1), dim3(32)}, stream, factors, c);
}

void log_order(cudaStream_t stream, dim3 grid, dim3 block, Output y) {
  cuda::launch("log_order", order_kernel, {grid, block}, stream, y);
}

}  // namespace strata::emulator
