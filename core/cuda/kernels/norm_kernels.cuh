#pragma once

// A run is the `width` columns that are normalised together. A thread group, those that share threadIdx.y,
// takes one run and holds it in registers, so memory is read once. The part of a run beyond 16 KiB is read
// again.
//
// Where a run is a head that fills its group's registers, each thread holds both partners of RoPE. The
// kernels can then rotate too, which saves a pass over q and k in each direction.

#include <cstdint>

#include "core/cuda/kernels/maximum.cuh"
#include "core/cuda/kernels/rotation.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"
#include "core/cuda/view.h"

namespace strata::cuda::norm {

constexpr int kHeldPacks = 2;  // of each operand, by each thread
constexpr int kNotHeld = -1;
constexpr int kMaxGroupThreads = 512;

struct Runs {
  int64_t count;
  int64_t per_row;
  int width;
  float inverse_width;
  float epsilon;
  float offset;   // of the weight
  bool centered;  // subtracts the mean

  // Null past the last run, and for an operand that is left out.
  template <typename T>
  __device__ T* find(const View<T>& matrix, int64_t run) const {
    if (run >= count || matrix.data == nullptr) return nullptr;
    return per_row == 1 ? matrix.row(run) : matrix.row(run / per_row) + run % per_row * width;
  }
};

// Calls visit(slot, column) for this thread's packs that are held in registers.
template <int N, typename Visit>
__device__ __forceinline__ void for_held_packs(int width, const Visit& visit) {
#pragma unroll
  for (int slot = 0; slot < kHeldPacks; ++slot) {
    const int column = (slot * blockDim.x + threadIdx.x) * N;
    if (column < width) visit(slot, column);
  }
}

// The same for all of its packs. Only a wide run has more than are held.
template <int N, bool kWide, typename Visit>
__device__ __forceinline__ void for_packs(int width, const Visit& visit) {
  for_held_packs<N>(width, visit);
  if constexpr (kWide) {
#pragma unroll 1
    for (int column = (kHeldPacks * blockDim.x + threadIdx.x) * N; column < width; column += blockDim.x * N) {
      visit(kNotHeld, column);
    }
  }
}

// Which instance of a kernel runs.
enum class Form : uint8_t {
  held,         // the whole run is in registers
  wide,         // it is not
  rotated,      // it is held, and RoPE lies between the norm and memory
  with_maxima,  // it is held and is a whole row, whose ops::RowMaxima the kernel finds too
};

// Rotates the two packs that this thread holds of a run.
template <typename T, int N>
__device__ __forceinline__ void rotate_held(Pack<T, N> (&held)[kHeldPacks],
                                            const View<const int32_t>& positions,
                                            const View<const float>& table, const Runs& runs, int64_t run,
                                            float sign) {
  static_assert(kHeldPacks == 2);
  const float* angles = table.row(positions.data[run / runs.per_row]) + threadIdx.x * N;
  rotate(held[0], held[1], angles, runs.width / 2, sign);
}

// A thread's share of one run of one operand. A null run reads as zeros.
template <typename T, int N>
class Share {
 public:
  __device__ Share(const T* run, int width) : run_(run) {
    for_held_packs<N>(run == nullptr ? 0 : width,
                      [&](int slot, int column) { held_[slot] = load_pack<N>(run + column); });
  }

  __device__ Floats<N> get(int slot, int column) const {
    if (slot != kNotHeld) return unpack(held_[slot]);
    return run_ == nullptr ? Floats<N>{} : load<N>(run_ + column);
  }

  __device__ auto& held() { return held_; }

 private:
  const T* run_;
  Pack<T, N> held_[kHeldPacks] = {};
};

template <bool kWide, typename T, int N>
__device__ __forceinline__ float mean_of(const Share<T, N>& x, const Runs& runs) {
  if (!runs.centered) return 0;
  float sum = 0;
  for_packs<N, kWide>(runs.width, [&](int slot, int column) {
    const Floats<N> values = x.get(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += values[i];
  });
  return block_reduce(sum, Add{}) / static_cast<float>(runs.width);
}

// The whole block calls it.
__device__ __forceinline__ void store_maximum(float most, const View<float>& maxima, int64_t run) {
  most = block_reduce(most, Max{});
  if (threadIdx.x == 0 && run < maxima.columns) maxima.data[run] = most;
}

template <typename T, int N, Form kForm>
__global__ void __launch_bounds__(kMaxGroupThreads, 2)
    norm_kernel(View<const T> all_x, View<const T> weight, View<const T> bias, View<T> all_y,
                View<const int32_t> positions, View<const float> table, View<float> maxima, Runs runs) {
  constexpr bool kWide = kForm == Form::wide;
  const int64_t run = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const Share<T, N> x(runs.find(all_x, run), runs.width);
  const float mean = mean_of<kWide>(x, runs);
  float squares = 0;
  for_packs<N, kWide>(runs.width, [&](int slot, int column) {
    const Floats<N> values = x.get(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (values[i] - mean) * (values[i] - mean);
  });
  const float scale = rsqrtf(block_reduce(squares, Add{}) * runs.inverse_width + runs.epsilon);

  T* y = runs.find(all_y, run);
  if (y == nullptr && kForm != Form::with_maxima) return;
  const auto normalised = [&](int slot, int column) {
    Floats<N> values = x.get(slot, column);
    const Floats<N> w = weight.data != nullptr ? load<N>(weight.data + column) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (values[i] - mean) * scale * (w[i] + runs.offset);
    if (bias.data != nullptr) values += load<N>(bias.data + column);
    return pack_as<T>(values);
  };
  if constexpr (kForm == Form::rotated) {
    Pack<T, N> packs[kHeldPacks] = {};
    for_held_packs<N>(runs.width, [&](int slot, int column) { packs[slot] = normalised(slot, column); });
    rotate_held(packs, positions, table, runs, run, 1.0F);
    for_held_packs<N>(runs.width, [&](int slot, int column) { store_pack(y + column, packs[slot]); });
  } else if constexpr (kForm == Form::with_maxima) {
    float most = 0;
    for_held_packs<N>(y == nullptr ? 0 : runs.width, [&](int slot, int column) {
      const Pack<T, N> pack = normalised(slot, column);
      store_pack(y + column, pack);
      most = finite_maximum(most, pack);
    });
    store_maximum(most, maxima, run);
  } else {
    for_packs<N, kWide>(runs.width,
                        [&](int slot, int column) { store_pack(y + column, normalised(slot, column)); });
  }
}

// A thread's columns of its group's sum over runs, which ends up in `row`. With a null row it is dropped.
template <int N, bool kWide>
class GroupSum {
 public:
  __device__ GroupSum(float* row, int width) : row_(row) {
    for_packs<N, kWide>(row == nullptr ? 0 : width, [&](int slot, int column) {
      if (slot == kNotHeld) store(row + column, Floats<N>{});
    });
  }

  __device__ void add(int slot, int column, Floats<N> values) {
    if (slot != kNotHeld) {
      held_[slot] += values;
    } else if (row_ != nullptr) {
      values += load<N>(row_ + column);
      store(row_ + column, values);
    }
  }

  __device__ void finish(int width) {
    for_held_packs<N>(row_ == nullptr ? 0 : width,
                      [&](int slot, int column) { store(row_ + column, held_[slot]); });
  }

 private:
  float* row_;
  Floats<N> held_[kHeldPacks] = {};
};

// With n = (x - mean) * scale and g = dy * weight: dx = (g - mean(g) - n * mean(g * n)) * scale, where RMS
// norm leaves out mean(g).
struct RunStatistics {
  float mean;
  float scale;
  float mean_g;
  float mean_gn;
};

template <bool kWide, typename T, int N>
__device__ __forceinline__ RunStatistics statistics_of(const Share<T, N>& x, const Share<T, N>& dy,
                                                       const Share<T, N>& weight, const Runs& runs) {
  const float mean = mean_of<kWide>(x, runs);
  float sums[3] = {};
  for_packs<N, kWide>(runs.width, [&](int slot, int column) {
    const Floats<N> values = x.get(slot, column), gradient = dy.get(slot, column),
                    w = weight.get(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[0] += (values[i] - mean) * (values[i] - mean);
      sums[1] += gradient[i] * (w[i] + runs.offset);
      sums[2] += gradient[i] * (w[i] + runs.offset) * (values[i] - mean);
    }
  });
  block_reduce_each(sums, Add{});
  const float scale = rsqrtf(sums[0] * runs.inverse_width + runs.epsilon);
  return {mean, scale, runs.centered ? sums[1] * runs.inverse_width : 0,
          sums[2] * runs.inverse_width * scale};
}

// Each group takes many runs, and leaves their weight gradients summed in its row of `dweights` and
// `dbiases`. It starts to load the next run before it works on this one, which keeps the memory busy; wide
// runs leave no registers for that.
template <typename T, int N, Form kForm>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    norm_backward_kernel(View<const T> all_x, View<const T> all_weight, View<const T> all_dy,
                         View<const T> all_dresidual, View<T> all_dx, View<float> dweights,
                         View<float> dbiases, View<const int32_t> positions, View<const float> table,
                         View<float> maxima, Runs runs) {
  constexpr bool kWide = kForm == Form::wide;
  const int64_t group = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  GroupSum<N, kWide> dweight(dweights.row(group), runs.width);
  GroupSum<N, kWide> dbias(dbiases.data == nullptr ? nullptr : dbiases.row(group), runs.width);
  const auto share = [&](const View<const T>& matrix, int64_t run) {
    return Share<T, N>(runs.find(matrix, run), runs.width);
  };
  const Share<T, N> weight(all_weight.data, runs.width);
  Share<T, N> next_x = share(all_x, group), next_dy = share(all_dy, group);

  for (int64_t run = group; run - threadIdx.y < runs.count; run += dweights.rows) {
    const Share<T, N> x = next_x, dresidual = share(all_dresidual, run);
    Share<T, N> dy = next_dy;
    const auto load_next = [&] {
      next_x = share(all_x, run + dweights.rows);
      next_dy = share(all_dy, run + dweights.rows);
    };
    if (!kWide) load_next();
    if constexpr (kForm == Form::rotated) {
      if (run < runs.count) rotate_held(dy.held(), positions, table, runs, run, -1.0F);
    }
    const RunStatistics statistics = statistics_of<kWide>(x, dy, weight, runs);

    T* dx = runs.find(all_dx, run);
    [[maybe_unused]] float most = 0;
    for_packs<N, kWide>(dx == nullptr ? 0 : runs.width, [&](int slot, int column) {
      const Floats<N> values = x.get(slot, column), gradient = dy.get(slot, column);
      const Floats<N> w = weight.get(slot, column);
      Floats<N> result = dresidual.get(slot, column), for_weight;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float n = (values[i] - statistics.mean) * statistics.scale;
        result[i] += (gradient[i] * (w[i] + runs.offset) - statistics.mean_g - n * statistics.mean_gn) *
                     statistics.scale;
        for_weight[i] = gradient[i] * n;
      }
      dweight.add(slot, column, for_weight);
      dbias.add(slot, column, gradient);
      store(dx + column, result);
      if constexpr (kForm == Form::with_maxima) most = finite_maximum(most, pack_as<T>(result));
    });
    if constexpr (kForm == Form::with_maxima) store_maximum(most, maxima, run);
    if (kWide) load_next();
  }
  dweight.finish(runs.width);
  dbias.finish(runs.width);
}

}  // namespace strata::cuda::norm
