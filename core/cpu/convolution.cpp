// The causal convolution. A task takes some rows of a block of channels, whose weights and sums stay in the
// first-level cache, in fp32 and with a row for each tap. It takes kTokens tokens at once, so that they share
// their loads and their chains of dependent steps overlap. A filter is lengthened to 4 or 8 taps by leading
// zeros.

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/convolution.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMostTaps = ops::Convolution::kMostTaps;
constexpr int kTokens = 4;
constexpr int64_t kChannels = 512;           // of a block
constexpr int64_t kRowsAhead = 2 * kTokens;  // of a prefetch

// The extra cache line keeps an array of these out of a few sets of the cache.
struct alignas(kCacheLineBytes) Channels {
  float at[kChannels + kCacheLineBytes / sizeof(float)];
};

template <typename T>
constexpr T kZeros[kChannels] = {};

// The gradients of a block's weights, which end at kMostTaps, and then of its bias.
using Sums = std::array<Channels, kMostTaps + 1>;

struct Tasks {
  Tasks(const ConstTensor& x, int threads)
      : rows(x.rows),
        columns(x.columns),
        blocks(divide_up(columns, kChannels)),
        parts(std::min(divide_up(rows, 128), divide_up(int64_t{8} * threads, blocks))) {}

  int64_t count() const { return parts * blocks; }
  Range tokens(int64_t task) const { return part_of(rows, parts, task / blocks); }
  Range channels(int64_t task) const { return overlap({task % blocks * kChannels, kChannels}, {0, columns}); }

  int64_t rows, columns, blocks, parts;
};

// Calls body with each document that has some of `tokens`.
template <typename Body>
void for_each_document(const ops::Documents& documents, Range tokens, const Body& body) {
  if (tokens.empty()) return;
  const int32_t* offsets = documents.offsets.as<int32_t>();
  for (const int32_t* start = std::upper_bound(offsets, offsets + documents.count(), tokens.first) - 1;
       *start < tokens.end(); ++start) {
    body(Range{start[0], start[1] - start[0]});
  }
}

HWY_INLINE float widened(float x) {
  return x;
}
HWY_INLINE float widened(Bf16 x) {
  return bf16_to_float(x);
}

// Calls body(0) to body(Count - 1), unrolled so that arrays of vectors stay in registers.
template <int Count, typename Body>
HWY_INLINE void unrolled(const Body& body) {
  STRATA_UNROLL
  for (int i = 0; i < Count; ++i) body(i);
}

// Where `Count` rows of x from `first` are. Those outside `present` are at `absent`.
template <int Count, typename T, typename Byte>
HWY_INLINE std::array<T*, Count> rows_from(const TensorView<Byte>& x, int64_t first, Range present,
                                           T* absent) {
  std::array<T*, Count> rows;
  for (int i = 0; i < Count; ++i) rows[i] = present.holds(first + i) ? row_of<T>(x, first + i) : absent;
  return rows;
}

// odds = e^-z, so that sigmoid(z) = 1 / (1 + odds) and 1 - sigmoid(z) = odds * sigmoid(z).
HWY_INLINE Vector odds_of(Vector z) {
  return exponential(hn::Min(hn::Neg(z), broadcast(88)));
}

// One block of channels. Of the format, it uses only the fastest way to round.
template <typename Format, typename T, int Taps>
class Filter {
 public:
  Filter(const auto& op, Range channels)
      : channels_(channels), x_(op.x.slice_columns(channels)), silu_(op.silu) {
    const int64_t taps = op.weight.columns;
    for (int64_t c = 0; c < channels.count; ++c) {
      const T* weight = row_of<T>(op.weight, channels.first + c);
      for (int64_t j = 0; j < taps; ++j) weights_[Taps - taps + j].at[c] = widened(weight[j]);
    }
    if (!op.bias.empty()) convert(op.bias.template as<T>() + channels.first, bias_.at, channels.count);
  }

  void forward(const ops::Convolution& op, Range document, Range own) {
    const Tensor all_y = op.y.slice_columns(channels_);
    const int64_t x_ahead = kRowsAhead * x_.stride, y_ahead = kRowsAhead * all_y.stride;
    for (int64_t t = own.first; t < own.end(); t += kTokens) {
      auto x = rows_from<kWindow>(x_, t - (Taps - 1), document, kZeros<T>);
      if (document.first == 0) {
        for (int64_t back = 1; back <= op.history.rows && t + back < Taps; ++back)
          x[Taps - 1 - t - back] = row_of<T>(op.history, op.history.rows - back) + channels_.first;
      }
      const auto y = rows_from<kTokens>(all_y, t, own, unwanted_);
      for_each_vector(channels_.count, [&](int64_t i, int64_t n) STRATA_INLINE {
        Vector inputs[kWindow], z[kTokens];
        unrolled<kWindow>([&](int r) STRATA_INLINE { inputs[r] = load(x[r] + i, n); });
        convolve(inputs, i, z);
        if (silu_)
          unrolled<kTokens>([&](int r) STRATA_INLINE { z[r] = z[r] / (broadcast(1) + odds_of(z[r])); });
        unrolled<kTokens>([&](int r) STRATA_INLINE {
          prefetch_far(x[Taps - 1 + r] + i + x_ahead);
          prefetch_far(y[r] + i + y_ahead);
          write(z[r], y[r] + i, n);
        });
      });
    }
  }

  // It goes from the last token. Before that it takes those of the next task that read its own, and writes
  // nothing.
  void backward(const ops::ConvolutionBackward& op, Range document, Range own, Sums& sums) {
    const ConstTensor all_dy = op.dy.slice_columns(channels_);
    const Tensor all_dx = op.dx.slice_columns(channels_);
    const int64_t x_ahead = kRowsAhead * x_.stride, dy_ahead = kRowsAhead * all_dy.stride,
                  dx_ahead = kRowsAhead * all_dx.stride;
    const int64_t end = own.end() + (own.end() < document.end() ? round_up(Taps - 1, kTokens) : 0);
    Channels later[Taps - 1] = {};  // the gradients of z of the tokens that follow
    for (int64_t t = end - kTokens; t + kTokens > own.first; t -= kTokens) {
      const auto x = rows_from<kWindow>(x_, t - (Taps - 1), document, kZeros<T>);
      const auto dy = rows_from<kTokens>(all_dy, t, {own.first, document.end() - own.first}, kZeros<T>);
      const auto dx = rows_from<kTokens>(all_dx, t, own, unwanted_);
      const bool adds = t < own.end() && !(op.dweight.empty() && op.dbias.empty());
      for_each_vector(channels_.count, [&](int64_t i, int64_t n) STRATA_INLINE {
        Vector inputs[kWindow], dz[kWindow];
        unrolled<kWindow>([&](int r) STRATA_INLINE { inputs[r] = load(x[r] + i, n); });
        unrolled<kTokens>([&](int r) STRATA_INLINE {
          prefetch_far(x[r] + i - x_ahead);
          prefetch_far(dy[r] + i - dy_ahead);
          prefetch_far(dx[r] + i - dx_ahead);
          dz[r] = load(dy[r] + i, n);
        });
        if (silu_) silu_backward(inputs, i, dz);
        if (adds) add_to_sums(inputs, dz, i, sums);
        unrolled<Taps - 1>([&](int r) STRATA_INLINE { dz[kTokens + r] = load(later[r].at + i); });
        unrolled<Taps - 1>([&](int r) STRATA_INLINE { store(dz[r], later[r].at + i); });
        Vector results[kTokens];
        unrolled<kTokens>([&](int r) STRATA_INLINE { results[r] = weight(Taps - 1, i) * dz[r]; });
        unrolled<Taps - 1>([&](int j) STRATA_INLINE {
          unrolled<kTokens>([&](int r) STRATA_INLINE {
            results[r] = hn::MulAdd(weight(j, i), dz[r + Taps - 1 - j], results[r]);
          });
        });
        unrolled<kTokens>([&](int r) STRATA_INLINE { write(results[r], dx[r] + i, n); });
      });
    }
  }

 private:
  static constexpr int kWindow = kTokens + Taps - 1;  // the rows of x that kTokens tokens see

  static HWY_INLINE void write(Vector v, T* to, int64_t count) {
    count == kLanes ? Format::write(v, to) : store(v, to, count);
  }

  HWY_INLINE Vector weight(int tap, int64_t i) const { return load(weights_[tap].at + i); }

  // z: before the activation
  HWY_INLINE void convolve(const Vector* inputs, int64_t i, Vector* z) const {
    unrolled<kTokens>([&](int r) STRATA_INLINE {
      z[r] = load(bias_.at + i);
      unrolled<Taps>([&](int j) STRATA_INLINE { z[r] = hn::MulAdd(weight(j, i), inputs[r + j], z[r]); });
    });
  }

  HWY_INLINE void silu_backward(const Vector* inputs, int64_t i, Vector* gradients) const {
    Vector z[kTokens];
    convolve(inputs, i, z);
    unrolled<kTokens>([&](int r) STRATA_INLINE {
      const Vector odds = odds_of(z[r]), sigmoid = broadcast(1) / (broadcast(1) + odds);
      gradients[r] = gradients[r] * hn::MulAdd(z[r] * sigmoid, odds * sigmoid, sigmoid);
    });
  }

  static HWY_INLINE void add_to_sums(const Vector* inputs, const Vector* dz, int64_t i, Sums& sums) {
    unrolled<Taps + 1>([&](int j) STRATA_INLINE {
      float* at = sums[kMostTaps - Taps + j].at + i;
      Vector sum = load(at);
      unrolled<kTokens>(
          [&](int r) STRATA_INLINE { sum = j < Taps ? hn::MulAdd(dz[r], inputs[r + j], sum) : sum + dz[r]; });
      store(sum, at);
    });
  }

  Channels weights_[Taps] = {};
  Channels bias_ = {};
  T unwanted_[kChannels];  // takes the results of tokens that are not the task's
  Range channels_;
  ConstTensor x_;
  bool silu_;
};

// Calls body(filter, document, its tokens in the task) for each document of a task.
template <typename Body>
void run_task(const auto& op, const Tasks& tasks, int64_t task, const Workers& workers, const Body& body) {
  const Range tokens = tasks.tokens(task);
  const auto use = [&](auto&& filter) {
    for_each_document(op.documents, tokens,
                      [&](Range document) { body(filter, document, overlap(document, tokens)); });
  };
  with_format(op.x.dtype, workers.bf16_products(), [&]<typename Format, typename T>(Format, T) {
    op.weight.columns <= 4 ? use(Filter<Format, T, 4>(op, tasks.channels(task)))
                           : use(Filter<Format, T, kMostTaps>(op, tasks.channels(task)));
  });
}

void convolution(const ops::Convolution& op, const Workers& workers) {
  const Tasks tasks(op.x, workers.threads());
  workers.for_each_task(tasks.count(), [&](int64_t task, int) {
    run_task(op, tasks, task, workers,
             [&](auto& filter, Range document, Range own) { filter.forward(op, document, own); });
  });
}

// Each task leaves its Sums in scratch.
void convolution_backward(const ops::ConvolutionBackward& op, const Workers& workers) {
  const Tasks tasks(op.x, workers.threads());
  Sums* sums = workers.scratch<Sums>();
  workers.for_each_task(tasks.count(), [&](int64_t task, int) {
    sums[task] = {};
    run_task(op, tasks, task, workers, [&](auto& filter, Range document, Range own) {
      filter.backward(op, document, own, sums[task]);
    });
  });
  workers.for_each_task(tasks.blocks, [&](int64_t block, int) HWY_ATTR {
    const Range channels = tasks.channels(block);
    const auto write = [&](int64_t row, float* to, int64_t step) HWY_ATTR {
      float* total = sums[block][row].at;
      for (int64_t task = block + tasks.blocks; task < tasks.count(); task += tasks.blocks)
        add_to(sums[task][row].at, total, channels.count);
      for (int64_t c = 0; c < channels.count; ++c)
        to[c * step] = total[c] + (op.accumulate ? to[c * step] : 0);
    };
    for (int64_t j = 0; j < op.dweight.columns; ++j)
      write(kMostTaps - op.dweight.columns + j, row_of<float>(op.dweight, channels.first) + j,
            op.dweight.stride);
    if (!op.dbias.empty()) write(kMostTaps, op.dbias.as<float>() + channels.first, 1);
  });
}

int64_t convolution_backward_bytes(const ops::ConvolutionBackward& op, int threads) {
  return Tasks(op.x, threads).count() * static_cast<int64_t>(sizeof(Sums));
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(Convolution, convolution);
STRATA_DISPATCH_KERNEL(ConvolutionBackward, convolution_backward);
HWY_EXPORT(convolution_backward_bytes);

int64_t scratch_bytes(const ops::ConvolutionBackward& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(convolution_backward_bytes)(op, threads);
}

}  // namespace strata::cpu
#endif
