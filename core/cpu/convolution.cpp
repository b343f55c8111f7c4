// The causal convolution. A task takes some rows of a block of channels, whose weights and sums stay in the
// first-level cache, in fp32 and with a row for each tap. Taps go four at a time, and those that are missing
// read zeros.

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/convolution.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostTaps = ops::Convolution::kMostTaps;
constexpr int64_t kChannels = 512;  // of a block
constexpr int64_t kRowsAhead = 6;   // of a prefetch

// The extra cache line keeps an array of these out of a few sets of the cache.
struct alignas(kCacheLineBytes) Channels {
  float at[kChannels + kCacheLineBytes / sizeof(float)];
};

template <typename T>
constexpr T kZeros[kChannels] = {};

// One row for each tap.
template <typename T>
using Window = std::array<const T*, kMostTaps>;

// The gradients of a block's weights, and then of its bias.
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
HWY_INLINE void for_each_document(const ops::Documents& documents, Range tokens, const Body& body) {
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

template <typename T>
class Filter {
 public:
  Filter(const auto& op, Range channels) : x_(op.x.slice_columns(channels)), taps_(op.weight.columns) {
    for (int64_t j = 0; j < round_up(taps_, 4); ++j) weights_[j] = {};
    for (int64_t c = 0; c < channels.count; ++c) {
      for (int64_t j = 0; j < taps_; ++j)
        weights_[j].at[c] = widened(row_of<T>(op.weight, channels.first + c)[j]);
    }
    if (!op.bias.empty()) convert(op.bias.template as<T>() + channels.first, bias_.at, channels.count);
  }

  // The rows of x that token t sees. `history` precedes the document, unless it is empty.
  Window<T> window(int64_t t, Range document, const ConstTensor& history = {}) const {
    Window<T> rows;
    rows.fill(kZeros<T>);
    for (int64_t j = 0; j < taps_; ++j) {
      const int64_t row = t - (taps_ - 1) + j;
      if (row >= document.first) {
        rows[j] = row_of<T>(x_, row);
      } else if (!history.empty()) {
        rows[j] = row_of<T>(history, history.rows + row - document.first);
      }
    }
    return rows;
  }

  // Calls body(i, n, first + the weighted sum of the rows) for each vector.
  template <typename From, typename Body>
  HWY_INLINE void mix(const Window<From>& rows, const float* first, const Body& body) const {
    const auto four = [&](int64_t tap, const float* terms, const auto& use) STRATA_INLINE {
      const From *a = rows[tap], *b = rows[tap + 1], *c = rows[tap + 2], *d = rows[tap + 3];
      const Channels* w = weights_ + tap;
      for_each_vector(x_.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        const Vector even = hn::MulAdd(load(w[0].at + i), load(a + i, n), load(terms + i));
        const Vector odd = hn::MulAdd(load(w[1].at + i), load(b + i, n), load(w[3].at + i) * load(d + i, n));
        use(i, n, hn::MulAdd(load(w[2].at + i), load(c + i, n), even) + odd);
      });
    };
    Channels later;
    if (taps_ > 4)
      four(4, first, [&](int64_t i, int64_t, Vector sum) STRATA_INLINE { store(sum, later.at + i); });
    four(0, taps_ > 4 ? later.at : first, body);
  }

  // z: before the activation. With odds = e^-z, sigmoid(z) = 1 / (1 + odds). One long chain of dependent
  // steps would leave the processor idle, so each pass is short.
  void find_odds(const Window<T>& rows, Channels& z, Channels& odds) const {
    mix(rows, bias_.at, [&](int64_t i, int64_t, Vector sum) STRATA_INLINE { store(sum, z.at + i); });
    for (int64_t i = 0, end = x_.columns; i < end; i += kLanes)
      store(exponential(hn::Min(hn::Neg(load(z.at + i)), broadcast(88))), odds.at + i);
  }

  const float* bias() const { return bias_.at; }

 private:
  ConstTensor x_;
  int64_t taps_;
  Channels weights_[kMostTaps];
  Channels bias_ = {};
};

template <typename T>
HWY_INLINE void prefetch_row(const ConstTensor& x, int64_t row) {
  for (int64_t i = 0; i < x.columns; i += kCacheLineBytes / sizeof(T)) prefetch_far(row_of<T>(x, row) + i);
}

template <typename T>
void forward_task(const ops::Convolution& op, Range tokens, Range channels) {
  const Filter<T> filter(op, channels);
  const ConstTensor history = op.history.empty() ? op.history : op.history.slice_columns(channels);
  Channels z, odds;
  for_each_document(op.documents, tokens, [&](Range document) HWY_ATTR {
    const Range own = overlap(document, tokens);
    for (int64_t t = own.first; t < own.end(); ++t) {
      const Window<T> rows = filter.window(t, document, document.first == 0 ? history : ConstTensor{});
      T* y = row_of<T>(op.y, t) + channels.first;
      prefetch_row<T>(op.x.slice_columns(channels), t + kRowsAhead);
      if (op.silu) filter.find_odds(rows, z, odds);
      prefetch_row<T>(op.y.slice_columns(channels), t + kRowsAhead);
      if (op.silu) {
        for_each_vector(channels.count, [&](int64_t i, int64_t n) STRATA_INLINE {
          store(load(z.at + i) / (broadcast(1) + load(odds.at + i)), y + i, n);
        });
      } else {
        filter.mix(rows, filter.bias(),
                   [&](int64_t i, int64_t n, Vector sum) STRATA_INLINE { store(sum, y + i, n); });
      }
    }
  });
}

// The gradient of z.
template <typename T>
void activation_backward(const Filter<T>& filter, bool silu, const Window<T>& rows, const T* dy, int64_t size,
                         Channels& dz) {
  if (!silu) {
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE { store(load(dy + i, n), dz.at + i); });
    return;
  }
  Channels odds;
  filter.find_odds(rows, dz, odds);
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
    const Vector sigmoid = broadcast(1) / (broadcast(1) + load(odds.at + i));
    const Vector slope = hn::MulAdd(load(dz.at + i) * sigmoid, load(odds.at + i) * sigmoid, sigmoid);
    store(load(dy + i, n) * slope, dz.at + i);
  });
}

template <typename T>
void add_to_sums(const Window<T>& rows, int64_t taps, const Channels& dz, int64_t size, Sums& sums) {
  for (int64_t tap = 0; tap < taps; tap += 4) {
    const T* x[] = {rows[tap], rows[tap + 1], rows[tap + 2], rows[tap + 3]};
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector gradient = load(dz.at + i);
      STRATA_UNROLL
      for (int64_t j = 0; j < 4; ++j)
        store(hn::MulAdd(gradient, load(x[j] + i, n), load(sums[tap + j].at + i)), sums[tap + j].at + i);
    });
  }
}

// It goes from the last token, and starts with those of the next task whose gradients it needs.
template <typename T>
void backward_task(const ops::ConvolutionBackward& op, Range tokens, Range channels, Sums& sums) {
  const Filter<T> filter(op, channels);
  const int64_t taps = op.weight.columns, size = channels.count;
  const int64_t ring = round_up(taps, 4);
  Channels dz[kMostTaps];  // token t's is at t % ring
  sums = {};
  for_each_document(op.documents, tokens, [&](Range document) HWY_ATTR {
    const Range own = overlap(document, tokens);
    for (int64_t t = std::min(own.end() + taps - 1, document.end()) - 1; t >= own.first; --t) {
      const Window<T> rows = filter.window(t, document);
      Channels& gradient = dz[t & (ring - 1)];
      prefetch_row<T>(op.x.slice_columns(channels), t - (taps - 1) - kRowsAhead);
      activation_backward(filter, op.silu, rows, row_of<T>(op.dy, t) + channels.first, size, gradient);
      if (t >= own.end()) continue;
      prefetch_row<T>(op.dy.slice_columns(channels), t - kRowsAhead);
      if (!op.dweight.empty()) add_to_sums(rows, taps, gradient, size, sums);
      if (!op.dbias.empty()) add_to(gradient.at, sums.back().at, size);

      Window<float> readers;
      readers.fill(kZeros<float>);
      for (int64_t later = t; later < std::min(t + taps, document.end()); ++later)
        readers[taps - 1 - (later - t)] = dz[later & (ring - 1)].at;
      T* dx = row_of<T>(op.dx, t) + channels.first;
      prefetch_row<T>(op.dx.slice_columns(channels), t - kRowsAhead);
      filter.mix(readers, kZeros<float>,
                 [&](int64_t i, int64_t n, Vector sum) STRATA_INLINE { store(sum, dx + i, n); });
    }
  });
}

void convolution(const ops::Convolution& op, const Workers& workers) {
  const Tasks tasks(op.x, workers.threads());
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_task(tasks.count(), [&](int64_t task, int) {
      forward_task<T>(op, tasks.tokens(task), tasks.channels(task));
    });
  });
}

// Each task leaves its Sums in scratch.
void convolution_backward(const ops::ConvolutionBackward& op, const Workers& workers) {
  const Tasks tasks(op.x, workers.threads());
  Sums* sums = workers.scratch<Sums>();
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_task(tasks.count(), [&](int64_t task, int) {
      backward_task<T>(op, tasks.tokens(task), tasks.channels(task), sums[task]);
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
      write(j, row_of<float>(op.dweight, channels.first) + j, op.dweight.stride);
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
