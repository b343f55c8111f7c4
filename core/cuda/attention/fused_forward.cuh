#pragma once

#include "core/cuda/attention/fused_tiling.cuh"
#include "core/cuda/attention/scores.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::fused {

// The softmax of a warp's rows, which sees its scores a step at a time. A weight is 2^(exponent - level),
// where a row's level is its running maximum, or a little less.
template <int kOwnRows>
class RunningSoftmax {
 public:
  // `sink` is an exponent that joins each row's total, or minus infinity.
  __device__ __forceinline__ explicit RunningSoftmax(float sink) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      level_[i] = fmaxf(sink, kLowestLevel);
      total_[i] = lane_index() % 4 == 0 ? power_of_two(sink - level_[i]) : 0.0F;
    }
  }

  // Turns scores into weights. Where that needs a higher level, it scales `sums` down to it.
  template <typename Scores, typename Sums>
  __device__ __forceinline__ void absorb(Scores& scores, float to_exponent, Sums& sums) {
    float peaks[kOwnRows] = {};
    scores.for_each([&](float score, int i, int j) { peaks[i] = j == 0 ? score : fmaxf(peaks[i], score); });
    bool rises = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      peaks[i] *= to_exponent;
      rises |= peaks[i] > level_[i] + kHeadroom;
    }
    if (__any_sync(0xffffffffU, rises)) {
      float rescale[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const float peak = warp_reduce(peaks[i], Max(), 4);
        const float level = peak > level_[i] + kHeadroom ? peak : level_[i];
        rescale[i] = power_of_two(level_[i] - level);
        total_[i] *= rescale[i];
        level_[i] = level;
      }
      sums.for_each([&](float& sum, int i, int) { sum *= rescale[i]; });
    }
    scores.for_each([&](float& score, int i, int) {
      score = power_of_two(fmaf(score, to_exponent, -level_[i]));
      total_[i] += score;
    });
  }

  // Divides `sums` by the weights' totals.
  template <typename Sums>
  __device__ __forceinline__ void finish(Sums& sums, float (&log_sum_exp)[kOwnRows]) const {
    float inverses[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float total = warp_reduce(total_[i], Add(), 4);
      inverses[i] = __fdividef(1, total);
      log_sum_exp[i] = (level_[i] + log2f(total)) * (1 / kLog2E);
    }
    sums.for_each([&](float& sum, int i, int) { sum *= inverses[i]; });
  }

 private:
  // Weights may be as large as 2 to this power, which loses no precision and spares most rescaling.
  static constexpr float kHeadroom = 8;
  static constexpr float kLowestLevel = -1e30F;  // finite, since a step may hide all of a row's scores

  float level_[kOwnRows];
  float total_[kOwnRows];  // of this lane's columns
};

template <typename Tiles>
struct ForwardShared {
  SharedTile<Tiles::kRows, Tiles::kKeySize> q;
  SharedTile<Tiles::kStep, Tiles::kKeySize> k;
  SharedTile<Tiles::kStep, Tiles::kValueSize> v;
  Mask<Tiles> mask;
};

// A block for each head and tile of queries. The values load while the keys are multiplied, and the next keys
// while the values are.
template <typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    forward(View<const Bf16> q, View<const Bf16> k, View<const Bf16> v, View<const Bf16> sinks,
            View<const int32_t> offsets, Shape shape, View<Bf16> y, View<float> log_sum_exp) {
  using Products = typename Tiles::Products;
  using Scores = typename Tiles::Scores;
  constexpr int threads = Tiles::kThreads;
  auto& shared = *static_cast<ForwardShared<Tiles>*>(dynamic_shared_memory());
  const auto [head, first_query] = query_block<Tiles>(shape);
  const int k_column = head / shape.group * shape.key_size, v_column = head / shape.group * shape.value_size;
  const int slice_column = Tiles::slice() * Tiles::kValueSlice;

  shared.q.template start_load<threads>(q, first_query, head * shape.key_size, shape.key_size);
  shared.mask.fill(first_query, q.rows,
                   [&](int query) { return keys_seen_by(query, offsets, shape.window); });
  const Span keys = shared.mask.steps();
  shared.k.template start_load<threads>(k, keys.begin, k_column, shape.key_size);

  Fragment<Tiles::kWarpRows, Tiles::kValueSlice> sums;
  RunningSoftmax<Scores::kOwnRows> softmax(sink_of(sinks, head) * kLog2E);
  for (int key = keys.begin; key < keys.end; key += Tiles::kStep) {
    const bool meets = shared.mask.meets(key);
    Scores scores;
    await_tiles<Tiles>();
    shared.v.template start_load<threads>(v, key, v_column, shape.value_size);
    if (meets) Products::add_with_transpose(scores, shared.q, Tiles::warp_row(), shared.k);

    await_tiles<Tiles>();
    if (key + Tiles::kStep < keys.end)
      shared.k.template start_load<threads>(k, key + Tiles::kStep, k_column, shape.key_size);
    if (!meets) continue;
    if (shape.to_tanh != 0)
      scores.for_each([&](float& score, int, int) { score = quick_tanh(score * shape.to_tanh); });
    shared.mask.apply(scores, key);
    softmax.absorb(scores, shape.to_exponent, sums);
    Products::add(sums, RoundedFragment(scores), shared.v, slice_column);
  }

  const int first_row = first_query + Tiles::warp_row();
  float logarithms[Scores::kOwnRows];
  softmax.finish(sums, logarithms);
  sums.store(y, first_row, head * shape.value_size + slice_column, shape.value_size - slice_column);
  if (Tiles::slice() != 0 || lane_index() % 4 != 0) return;
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    if (first_row + Scores::row(i) < q.rows)
      log_sum_exp.row(first_row + Scores::row(i))[head] = logarithms[i];
  }
}

}  // namespace strata::cuda::fused
