// The pieces of attention that work on one tile: a few keys against kQueries queries of one head.
//
// Scores are kept as [keys, kQueries], with a query in each lane. So the softmax needs no sums across lanes,
// and keys and values, which only get broadcast, are never transposed.

#include "core/cpu/attention_task-inl.h"
#include "core/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

constexpr int kQueryVectors = kHas32Registers ? 4 : 2;
constexpr int64_t kQueries = kQueryVectors * kLanes;
constexpr int64_t kKeys = 96;

// c (+)= a b, where a and b are small matrices of words. `columns` is a whole number of vectors.
struct SmallProduct {
  const float* a;  // word (row, k) is at row * a_stride + k * a_step
  int64_t a_stride, a_step;
  const float* b;  // [depth, columns]
  float* c;        // [rows, columns]
  int64_t rows, columns, depth;
  bool accumulate;
};

template <typename Format, int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const SmallProduct& p, int64_t top, int64_t left) {
  const int64_t a_stride = p.a_stride, a_step = p.a_step, stride = p.columns;
  const float* a = p.a + top * a_stride;
  const float* b = p.b + left;
  float* c = p.c + top * stride + left;
  Tile<Rows, Vectors, Format> tile;
  for (int64_t k = p.depth; k > 0; --k, a += a_step, b += stride) tile.add_outer_product(a, a_stride, b);
  if (p.accumulate) tile.add(c, stride);
  tile.write(c, stride);
}

template <typename Format, int Vectors>
void multiply_columns(const SmallProduct& p, int64_t left, Lookahead& lookahead) {
  int64_t top = 0;
  for (; top + 6 <= p.rows; top += 6) {
    lookahead.advance();
    multiply_tile<Format, 6, Vectors>(p, top, left);
  }
  if (top + 4 <= p.rows) {
    multiply_tile<Format, 4, Vectors>(p, top, left);
    top += 4;
  }
  for (; top + 2 <= p.rows; top += 2) multiply_tile<Format, 2, Vectors>(p, top, left);
  for (; top < p.rows; ++top) multiply_tile<Format, 1, Vectors>(p, top, left);
}

template <typename Format>
void multiply(const SmallProduct& p, Lookahead& lookahead) {
  int64_t left = 0;
  for (; left + kQueries <= p.columns; left += kQueries)
    multiply_columns<Format, kQueryVectors>(p, left, lookahead);
  for (; left < p.columns; left += kLanes) multiply_columns<Format, 1>(p, left, lookahead);
}

// Positions count from the start of the document.
struct TileSpan {
  int64_t first_query, first_key, keys;  // the keys are whole words
};

// Sets the score of each key that a query does not see to minus infinity.
inline void mask(const TileSpan& span, int64_t window, float* scores) {
  const Vector hidden = broadcast(-kInfinity);
  for (int64_t key = 0; key < span.keys; ++key, scores += kQueries) {
    const int64_t first_lane = span.first_key + key - span.first_query;
    const int64_t end_lane = window > 0 ? first_lane + window : kQueries;
    if (first_lane <= 0 && end_lane >= kQueries) continue;
    for (int64_t j = 0; j < kQueries; j += kLanes) {
      const auto before = hn::FirstN(kFloats, std::clamp<int64_t>(first_lane - j, 0, kLanes));
      const auto within = hn::FirstN(kFloats, std::clamp<int64_t>(end_lane - j, 0, kLanes));
      store(hn::IfThenElse(hn::AndNot(before, within), load(scores + j), hidden), scores + j);
    }
  }
}

// Replaces each score by tanh(factor * score).
inline void squash(float* scores, int64_t keys, float factor) {
  for (float* at = scores; at < scores + keys * kQueries; at += kLanes) {
    const Vector growth = exponential(hn::Min(broadcast(80), load(at) * broadcast(2 * factor)));
    store(broadcast(1) - broadcast(2) / (broadcast(1) + growth), at);
  }
}

// A softmax that sees its keys a tile at a time.
struct RunningSoftmax {
  HWY_ALIGN float largest[kQueries];
  HWY_ALIGN float total[kQueries];  // of e^(scaled score - largest)

  // `sink` is a scaled score that joins each total, or minus infinity.
  explicit RunningSoftmax(float sink) {
    std::fill_n(largest, kQueries, std::max(sink, std::numeric_limits<float>::lowest()));
    std::fill_n(total, kQueries, sink == -kInfinity ? 0.0F : 1.0F);
  }

  // Turns scores into e^(scale * score - largest), as words across the keys, and rescales `output`
  // [head_size, kQueries] to the new largest.
  template <typename Format>
  void absorb(float* scores, int64_t keys, float scale, float* output, int64_t head_size) {
    Tile<1, kQueryVectors> peaks, sums;
    peaks.for_each([&](Vector& peak, int64_t, int64_t) STRATA_INLINE { peak = broadcast(-kInfinity); });
    for (const float* row = scores; row < scores + keys * kQueries; row += kQueries) {
      peaks.for_each([&](Vector& peak, int64_t, int64_t j)
                         STRATA_INLINE { peak = hn::Max(peak, load(row + j)); });
    }
    sums.for_each([&](Vector& sum, int64_t, int64_t j) STRATA_INLINE {
      const Vector peak = hn::Max(load(largest + j), peaks.sums[0][j / kLanes] * broadcast(scale));
      const Vector correction = exponential(load(largest + j) - peak);
      store(peak, largest + j);
      sum = load(total + j) * correction;
      for (int64_t i = j; i < head_size * kQueries; i += kQueries)
        store(load(output + i) * correction, output + i);
    });
    for (int64_t word = 0; word < keys / Format::kPerWord; ++word) {
      sums.for_each([&](Vector& sum, int64_t, int64_t j) STRATA_INLINE {
        Vector weights[Format::kPerWord];
        STRATA_UNROLL
        for (int64_t i = 0; i < Format::kPerWord; ++i) {
          const Vector score = load(scores + (word * Format::kPerWord + i) * kQueries + j);
          weights[i] = exponential(hn::MulSub(score, broadcast(scale), load(largest + j)));
          sum = sum + weights[i];
        }
        store(Format::join_across(weights), scores + word * kQueries + j);
      });
    }
    sums.for_each([&](Vector& sum, int64_t, int64_t j) STRATA_INLINE { store(sum, total + j); });
  }
};

// What the backward pass knows of each query.
struct QueryStatistics {
  HWY_ALIGN float log_totals[kQueries] = {};
  HWY_ALIGN float mean_gradients[kQueries] = {};  // dy . y
};

// Multiplies each gradient's distance from its query's mean by the slope of `squash`, so that
// softmax_backward gives the gradients from before that.
inline void squash_backward(const QueryStatistics& queries, int64_t keys, const float* scores,
                            float* gradients) {
  for (int64_t i = 0; i < keys * kQueries; i += kLanes) {
    const Vector score = load(scores + i), mean = load(queries.mean_gradients + i % kQueries);
    const Vector slope = hn::Max(zeros(), hn::NegMulAdd(score, score, broadcast(1)));  // 0 where masked
    store(hn::MulAdd(load(gradients + i) - mean, slope, mean), gradients + i);
  }
}

// Turns scores into probabilities, and the probabilities' gradients into those of the scaled scores. Each row
// is left as words along the queries. `across` gets the gradients as words across the keys.
template <typename Format>
void softmax_backward(const QueryStatistics& queries, int64_t keys, float scale, float* scores,
                      float* gradients, float* across) {
  constexpr int64_t kSide = Format::kPerWord;
  for (int64_t key = 0; key < keys; key += kSide) {
    STRATA_UNROLL
    for (int64_t left = 0; left < kQueries; left += kSide * kLanes) {
      Vector by_query[kSide][kSide];
      STRATA_UNROLL
      for (int64_t i = 0; i < kSide; ++i) {
        const int64_t row = (key + i) * kQueries;
        Vector probabilities[kSide], by_key[kSide];
        STRATA_UNROLL
        for (int64_t v = 0; v < kSide; ++v) {
          const int64_t j = left + v * kLanes;
          probabilities[v] =
              exponential(hn::MulSub(load(scores + row + j), broadcast(scale), load(queries.log_totals + j)));
          by_query[v][i] = by_key[v] =
              probabilities[v] * (load(gradients + row + j) - load(queries.mean_gradients + j));
        }
        store(Format::join_along(probabilities), scores + row + left / kSide);
        store(Format::join_along(by_key), gradients + row + left / kSide);
      }
      if (kSide == 1) continue;  // `across` is `gradients`
      STRATA_UNROLL
      for (int64_t v = 0; v < kSide; ++v)
        store(Format::join_across(by_query[v]), across + key / kSide * kQueries + left + v * kLanes);
    }
  }
}

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
