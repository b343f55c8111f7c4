#pragma once

// A token's scores, for both directions of the router. A warp takes a token, and lane l owns the experts l,
// l + 32, ..., in arrays of E elements in shared memory.

#include <cmath>
#include <tuple>

#include "core/cuda/experts/rows.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::experts {

constexpr float kTiny = 1e-20F;

// An optional vector of either working dtype.
struct AnyVector {
  explicit AnyVector(const ConstTensor& tensor)
      : f32(view_of<const float>(tensor.dtype == DType::f32 ? tensor : ConstTensor())),
        bf16(view_of<const Bf16>(tensor.dtype == DType::bf16 ? tensor : ConstTensor())) {}

  View<const float> f32;
  View<const Bf16> bf16;

  auto views() { return std::tie(f32, bf16); }

  __device__ float at(int index, float if_absent) const {
    if (bf16.data != nullptr) return static_cast<float>(bf16.data[index]);
    return f32.data != nullptr ? f32.data[index] : if_absent;
  }
};

// ops::RouterInputs
struct Router {
  explicit Router(const ops::RouterInputs& in)
      : policy(in.policy),
        logits(view_of<const float>(in.logits)),
        logit_bias(in.logit_bias),
        expert_scale(in.expert_scale),
        frequencies(in.frequencies),
        real_tokens(in.real_tokens),
        experts(static_cast<int>(in.logits.columns)),
        is_softmax(in.policy.scores == ops::RouterPolicy::Scores::softmax) {}

  ops::RouterPolicy policy;
  View<const float> logits;
  AnyVector logit_bias, expert_scale, frequencies;
  int64_t real_tokens;
  int experts;
  bool is_softmax;

  auto views() { return std::tie(logits, logit_bias, expert_scale, frequencies); }

  template <typename Action>
  __device__ __forceinline__ void for_own(const Action& action) const {
    for (int expert = lane_index(); expert < experts; expert += kWarpSize) action(expert);
  }

  // Of term(expert) over all experts.
  template <typename Term>
  __device__ __forceinline__ float sum(const Term& term) const {
    float total = 0;
    for_own([&](int expert) { total += term(expert); });
    return warp_reduce(total, Add());
  }

  // Returns what the scores are divided by to give probabilities.
  __device__ float find_scores(int64_t token, float* scores) const {
    float peak = -INFINITY;
    __syncwarp();
    for_own([&](int expert) {
      scores[expert] = logits.row(token)[expert] + logit_bias.at(expert, 0);
      peak = fmaxf(peak, scores[expert]);
    });
    if (is_softmax) peak = warp_reduce(peak, Max());
    const float total = sum([&](int expert) {
      return scores[expert] = is_softmax ? expf(scores[expert] - peak) : 1 / (1 + expf(-scores[expert]));
    });
    if (is_softmax) for_own([&](int expert) { scores[expert] /= total; });
    __syncwarp();
    return is_softmax ? 1 : total + kTiny;
  }

  // The sum of frequencies * probabilities.
  __device__ float mean_frequency(const float* scores, float divisor) const {
    if (frequencies.f32.data == nullptr) return 0;
    return sum([&](int expert) { return frequencies.at(expert, 0) * scores[expert]; }) / divisor;
  }

  // What a token's chosen scores are divided by. Each lane gives one of them, or 0.
  __device__ float divisor_of_chosen(float score) const {
    return policy.renormalises ? warp_reduce(score, Add()) + kTiny : 1;
  }
};

}  // namespace strata::cuda::experts
