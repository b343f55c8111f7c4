// The short causal convolution. A thread takes a few channels over a run of tokens, a document at a time, and
// keeps the latest rows in registers, so it reads each operand once.

#include <algorithm>

#include "core/cuda/attention/mask.cuh"
#include "core/cuda/kernels/curve.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 4;     // a thread's channels, if the operands are aligned
constexpr int kFewTaps = 4;   // and if there are no more taps than these
constexpr int kInFlight = 8;  // rows that a thread asks for at once

// A row of N channels for each tap, the oldest first.
template <int N, int kTaps>
struct Window {
  Floats<N> rows[kTaps] = {};

  __device__ __forceinline__ void push(const Floats<N>& row) {
#pragma unroll
    for (int j = 0; j + 1 < kTaps; ++j) rows[j] = rows[j + 1];
    rows[kTaps - 1] = row;
  }
};

template <int N>
__device__ __forceinline__ void add_product(Floats<N>& sum, const Floats<N>& a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += a[i] * b[i];
}

// The weights and biases of N channels. Missing taps are zeros at the oldest end.
template <int N, int kTaps>
struct Filter {
  Floats<N> taps[kTaps], bias;

  template <typename T>
  __device__ __forceinline__ Filter(const View<const T>& weight, const View<const T>& biases,
                                    int64_t channel) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      bias[i] = biases.data == nullptr ? 0 : static_cast<float>(biases.data[channel + i]);
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const int64_t tap = j - kTaps + weight.columns;
        taps[j][i] = tap < 0 ? 0 : static_cast<float>(weight.row(channel + i)[tap]);
      }
    }
  }

  __device__ __forceinline__ Floats<N> apply(const Window<N, kTaps>& x) const {
    Floats<N> sum = bias;
#pragma unroll
    for (int j = 0; j < kTaps; ++j) add_product(sum, taps[j], x.rows[j]);
    return sum;
  }
};

// This thread's part of x. Its channel may lie past the last.
struct Run {
  int64_t channel;
  int index, begin, end;
};

template <int N, typename T>
__device__ __forceinline__ Run run_of(const View<const T>& x, int run_tokens) {
  const auto strips = static_cast<unsigned>(divide_up(x.columns, kThreads * N));
  const auto index = static_cast<int>(blockIdx.x / strips);
  return {(int64_t{blockIdx.x % strips} * kThreads + threadIdx.x) * N, index, index * run_tokens,
          min((index + 1) * run_tokens, static_cast<int>(x.rows))};
}

// The rows of x from `first` on, with zeros for those outside `present`.
template <typename T, int N>
__device__ __forceinline__ void load_rows(Pack<T, N> (&rows)[kInFlight], const View<const T>& x, int first,
                                          int64_t channel, Span present) {
  const T* from = x.row(first) + channel;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i, from += x.stride) {
    rows[i] = filled_pack<T, N>(0);
    if (first + i >= present.begin && first + i < present.end) rows[i] = load_pack<N>(from);
  }
}

template <typename T, int N, int kTaps>
__global__ void __launch_bounds__(kThreads)
    convolution_kernel(View<const T> x, View<const T> weight, View<const T> bias, View<const T> history,
                       View<const int32_t> offsets, bool silu, int run_tokens, View<T> y) {
  const Run run = run_of<N>(x, run_tokens);
  if (run.channel >= x.columns) return;
  const Filter<N, kTaps> filter(weight, bias, run.channel);

  for (int begin = run.begin, end = 0; begin < run.end; begin = end) {
    const Span document = document_of(begin, offsets);
    end = min(document.end, run.end);
    Window<N, kTaps> window;
#pragma unroll
    for (int back = kTaps - 1; back > 0; --back) {
      const int t = begin - back;
      const bool remembered = document.begin == 0 && history.rows + t >= 0;
      window.push(t >= document.begin ? load<N>(x.row(t) + run.channel)
                  : remembered        ? load<N>(history.row(history.rows + t) + run.channel)
                                      : Floats<N>{});
    }
    for (int first = begin; first < end; first += kInFlight) {
      Pack<T, N> rows[kInFlight];
      load_rows(rows, x, first, run.channel, {begin, end});
#pragma unroll
      for (int row = 0; row < kInFlight; ++row) {
        window.push(unpack(rows[row]));
        Floats<N> result = filter.apply(window);
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = silu ? Silu::value(result[i]) : result[i];
        if (first + row < end) store(y.row(first + row) + run.channel, result);
      }
    }
  }
}

// With z the sum before the activation, a row of dx needs the next kTaps - 1 rows of dz, and those need as
// many earlier rows of x. shares: [runs, (taps + 1) * channels], each run's dweight^T and dbias; optional.
template <typename T, int N, int kTaps>
__global__ void __launch_bounds__(kThreads)
    convolution_backward_kernel(View<const T> x, View<const T> weight, View<const T> bias, View<const T> dy,
                                View<const int32_t> offsets, bool silu, int run_tokens, View<T> dx,
                                View<float> shares) {
  constexpr int reach = kTaps - 1;
  const Run run = run_of<N>(x, run_tokens);
  if (run.channel >= x.columns) return;
  const Filter<N, kTaps> filter(weight, bias, run.channel);
  Floats<N> dtaps[kTaps] = {}, dbias = {};

  for (int begin = run.begin, end = 0; begin < run.end; begin = end) {
    const Span document = document_of(begin, offsets);
    end = min(document.end, run.end);
    const int read_end = min(document.end, end + reach);
    Window<N, kTaps> inputs, slopes;
    for (int first = max(document.begin, begin - reach); first < end + reach; first += kInFlight) {
      Pack<T, N> x_rows[kInFlight], dy_rows[kInFlight];
      load_rows(x_rows, x, first, run.channel, {first, read_end});
      load_rows(dy_rows, dy, first, run.channel, {begin, read_end});
#pragma unroll
      for (int row = 0; row < kInFlight; ++row) {
        const int t = first + row;
        inputs.push(unpack(x_rows[row]));
        Floats<N> dz = unpack(dy_rows[row]), sum = {};
        if (silu) {
          const Floats<N> z = filter.apply(inputs);
#pragma unroll
          for (int i = 0; i < N; ++i) dz[i] *= Silu::slope(z[i]);
        }
        slopes.push(dz);
#pragma unroll
        for (int j = 0; j < kTaps; ++j) add_product(sum, filter.taps[j], slopes.rows[reach - j]);
        if (t - reach >= begin && t - reach < end) store(dx.row(t - reach) + run.channel, sum);
        if (t >= end) continue;
        dbias += dz;
#pragma unroll
        for (int j = 0; j < kTaps; ++j) add_product(dtaps[j], dz, inputs.rows[j]);
      }
    }
  }

  if (shares.data == nullptr) return;
  float* own = shares.row(run.index) + run.channel;
#pragma unroll
  for (int j = 0; j < kTaps; ++j) {
    if (const int64_t tap = j - kTaps + weight.columns; tap >= 0) store(own + tap * x.columns, dtaps[j]);
  }
  store(own + weight.columns * x.columns, dbias);
}

// sums: [taps + 1, channels]. A thread for each.
__global__ void place_gradients_kernel(View<const float> sums, View<float> dweight, View<float> dbias,
                                       bool accumulate) {
  const auto [tap, channel] = pack_position(blockIdx.x, threadIdx.x, sums.columns, 1);
  const bool is_bias = tap == sums.rows - 1;
  if (tap >= sums.rows || (is_bias ? dbias : dweight).data == nullptr) return;
  float& result = is_bias ? dbias.data[channel] : dweight.row(channel)[tap];
  result = sums.row(tap)[channel] + (accumulate ? result : 0);
}

// Enough runs to fill the GPU a few times, but none so short that its borders cost much.
int64_t most_runs(const ConstTensor& x, const Gpu& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 16, kShortestRun = 32;
  const int64_t wanted =
      kBlocksPerMultiprocessor * gpu.multiprocessors / divide_up(x.columns, kThreads * kWidth);
  return std::min(divide_up(x.rows, kShortestRun), std::max<int64_t>(wanted, 1));
}

struct Runs {
  int tokens;  // of each
  int64_t count;

  Runs(const ConstTensor& x, const Gpu& gpu)
      : tokens(static_cast<int>(divide_up(x.rows, most_runs(x, gpu)))), count(divide_up(x.rows, tokens)) {}

  Geometry geometry(int64_t channels, int width) const {
    return {grid_of(count * divide_up(channels, kThreads * width)), dim3(kThreads)};
  }
};

template <typename T, int N, int kTaps>
struct Instance {};

template <typename Action>
void with_instance(DType dtype, bool fast, const Action& action) {
  with_element(dtype, [&]<typename T>(Access<T, 1>) {
    fast ? action(Instance<T, kWidth, kFewTaps>{}) : action(Instance<T, 1, ops::Convolution::kMostTaps>{});
  });
}

bool is_fast(const ConstTensor& weight) {
  STRATA_CHECK(weight.columns <= ops::Convolution::kMostTaps);
  return weight.rows % kWidth == 0 && weight.columns <= kFewTaps;
}

}  // namespace

void run(const ops::Convolution& op, const LaunchContext& context) {
  const Runs runs(op.x, context.gpu);
  const bool fast = is_fast(op.weight) && rows_aligned(op.x, op.y, op.history);
  with_instance(op.x.dtype, fast, [&]<typename T, int N, int kTaps>(Instance<T, N, kTaps>) {
    launch("convolution", convolution_kernel<T, N, kTaps>, runs.geometry(op.x.columns, N), context.stream,
           op.x, op.weight, op.bias, op.history, op.documents.offsets, op.silu, runs.tokens, op.y);
  });
}

void run(const ops::ConvolutionBackward& op, const LaunchContext& context) {
  const Runs runs(op.x, context.gpu);
  const bool trained = !op.dweight.empty() || !op.dbias.empty();
  ScratchSpace scratch(context.scratch);
  const Tensor sums = scratch.take(DType::f32, trained ? op.weight.columns + 1 : 0, op.x.columns);
  const Tensor shares = scratch.take(DType::f32, runs.count, sums.elements());
  const bool fast = is_fast(op.weight) && rows_aligned(op.x, op.dy, op.dx);
  with_instance(op.x.dtype, fast, [&]<typename T, int N, int kTaps>(Instance<T, N, kTaps>) {
    launch("convolution_backward", convolution_backward_kernel<T, N, kTaps>, runs.geometry(op.x.columns, N),
           context.stream, op.x, op.weight, op.bias, op.dy, op.documents.offsets, op.silu, runs.tokens, op.dx,
           shares);
  });
  if (!trained) return;
  sum_columns(shares, Tensor::vector(sums.data, DType::f32, sums.elements()), {}, false, scratch,
              context.stream);
  launch("place_gradients", place_gradients_kernel, thread_per_pack(sums.rows, sums.columns, 1),
         context.stream, sums, op.dweight, op.dbias, op.accumulate);
}

int64_t scratch_bytes(const ops::ConvolutionBackward& op, const Gpu& gpu) {
  const int64_t runs = most_runs(op.x, gpu), sums = (op.weight.columns + 1) * op.x.columns;
  ScratchSpace scratch;
  scratch.take(DType::f32, 1, sums);
  scratch.take(DType::f32, runs, sums);
  return scratch.used_bytes() + sum_columns_scratch_bytes(runs, sums);
}

void preload_convolution() {
  preload(place_gradients_kernel);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const bool fast : {false, true}) {
      with_instance(dtype, fast, []<typename T, int N, int kTaps>(Instance<T, N, kTaps>) {
        preload(convolution_kernel<T, N, kTaps>);
        preload(convolution_backward_kernel<T, N, kTaps>);
      });
    }
  }
}

}  // namespace strata::cuda
