// The router. A block is one warp, which takes token after token. Each block sums over its own tokens, and a
// second kernel over the blocks.

#include <cmath>

#include "core/cuda/experts/experts.h"
#include "core/cuda/experts/router.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using namespace experts;

// Keys are ordered as their values are, with NaN lowest. No value has the key 0, which bars an expert.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isnan(value) ? 1 : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

// Bars the experts outside the best groups. `value_of` gives what an expert is chosen by.
template <typename ValueOf>
__device__ void bar_groups(const Router& router, const ValueOf& value_of, uint32_t* keys,
                           uint32_t* group_keys) {
  const int groups = static_cast<int>(router.policy.groups), size = router.experts / groups;
  for (int group = lane_index(); group < groups; group += kWarpSize) {
    float best = -INFINITY, second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      const float value = value_of(expert);
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    group_keys[group] = key_of(size > 1 ? best + second : best);
  }
  __syncwarp();
  router.for_own([&](int expert) {
    const int own = expert / size;
    int better = 0;
    for (int group = 0; group < groups; ++group)
      better += group_keys[group] > group_keys[own] || (group_keys[group] == group_keys[own] && group < own);
    if (better >= router.policy.kept_groups) keys[expert] = 0;
  });
}

// The expert with the highest key, and of those the first.
__device__ int best_expert(const Router& router, const uint32_t* keys) {
  uint64_t best = 0;
  const auto higher = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  router.for_own([&](int expert) {
    best = higher(best, uint64_t{keys[expert]} << 32 | ~static_cast<uint32_t>(expert));
  });
  return static_cast<int>(~static_cast<uint32_t>(warp_reduce(best, higher)));
}

constexpr int kRouteArrays = 4;

// sums: [blocks, E + 1], optional
__global__ void route_kernel(Router router, AnyVector choice_bias, View<int32_t> experts, View<float> weights,
                             View<float> sums) {
  float *scores = static_cast<float*>(dynamic_shared_memory()), *counts = scores + router.experts;
  uint32_t *keys = reinterpret_cast<uint32_t*>(counts + router.experts), *group_keys = keys + router.experts;
  const int lane = lane_index(), chosen = static_cast<int>(router.policy.chosen);
  const auto value_of = [&](int expert) { return scores[expert] + choice_bias.at(expert, 0); };
  router.for_own([&](int expert) { counts[expert] = 0; });
  float imbalance = 0;
  for (int64_t token = blockIdx.x; token < experts.rows; token += gridDim.x) {
    int own = ops::kNoExpert;  // lane j has the expert of slot j
    float weight = 0;
    if (token < router.real_tokens) {
      const float divisor = router.find_scores(token, scores);
      imbalance += static_cast<float>(router.experts) * router.mean_frequency(scores, divisor);
      router.for_own([&](int expert) { keys[expert] = key_of(value_of(expert)); });
      if (router.policy.kept_groups < router.policy.groups) bar_groups(router, value_of, keys, group_keys);
      for (int slot = 0; slot < chosen; ++slot) {
        const int best = best_expert(router, keys);
        if (lane == slot) own = best;
        if (lane != best % kWarpSize) continue;
        keys[best] = 0;
        ++counts[best];
      }
      const float score = lane < chosen ? scores[own] : 0;
      weight = score / router.divisor_of_chosen(score) * router.policy.scale;
      if (lane < chosen) weight *= router.expert_scale.at(own, 1);
    }
    if (lane >= chosen) continue;
    experts.row(token)[lane] = own;
    weights.row(token)[lane] = weight;
  }
  if (sums.data == nullptr) return;
  router.for_own([&](int expert) { sums.row(blockIdx.x)[expert] = counts[expert]; });
  if (lane == 0) sums.row(blockIdx.x)[router.experts] = imbalance;
}

constexpr int kBackwardSums = 3, kBackwardArrays = kBackwardSums + 2;

// sums: [blocks, d_logit_bias | d_expert_scale | counts]
template <typename T>
__global__ void route_backward_kernel(Router router, View<const int32_t> experts, View<const float> d_weights,
                                      float imbalance_weight, View<T> d_logits, View<float> sums) {
  const int lane = lane_index(), count = router.experts;
  float *d_bias = static_cast<float*>(dynamic_shared_memory()), *d_scale = d_bias + count,
        *counts = d_scale + count, *scores = counts + count, *d_scores = scores + count;
  router.for_own([&](int expert) { d_bias[expert] = d_scale[expert] = counts[expert] = 0; });
  for (int64_t token = blockIdx.x; token < d_logits.rows; token += gridDim.x) {
    if (token >= router.real_tokens) {
      router.for_own([&](int expert) { d_logits.row(token)[expert] = static_cast<T>(0.0F); });
      continue;
    }
    // The imbalance. A softmax's gradient would subtract the mean frequency in any case.
    const float divisor = router.find_scores(token, scores), mean = router.mean_frequency(scores, divisor);
    const float factor = imbalance_weight * static_cast<float>(count) / divisor;
    router.for_own(
        [&](int expert) { d_scores[expert] = factor * (router.frequencies.at(expert, 0) - mean); });
    __syncwarp();

    // The weights, with a lane for each slot.
    const int own = lane < router.policy.chosen ? experts.row(token)[lane] : ops::kNoExpert;
    const float score = own >= 0 ? scores[own] : 0, total = router.divisor_of_chosen(score),
                share = score / total;
    const float d_scaled = own >= 0 ? d_weights.row(token)[lane] * router.policy.scale : 0;
    const float d_share = own >= 0 ? d_scaled * router.expert_scale.at(own, 1) : 0;
    const float mean_d_share = router.policy.renormalises ? warp_reduce(d_share * share, Add()) : 0;
    if (own >= 0) {
      d_scores[own] += (d_share - mean_d_share) / total;
      d_scale[own] += d_scaled * share;
      ++counts[own];
    }
    __syncwarp();

    const float mean_d_score =
        router.is_softmax ? router.sum([&](int expert) { return d_scores[expert] * scores[expert]; }) : 0;
    router.for_own([&](int expert) {
      const float gradient = scores[expert] * (router.is_softmax ? d_scores[expert] - mean_d_score
                                                                 : d_scores[expert] * (1 - scores[expert]));
      d_logits.row(token)[expert] = static_cast<T>(gradient);
      d_bias[expert] += gradient;
    });
  }
  __syncwarp();
  for (int i = lane; i < kBackwardSums * count; i += kWarpSize) sums.row(blockIdx.x)[i] = d_bias[i];
}

// totals += the sums of the columns, with a warp for each.
template <typename T>
__global__ void add_columns_kernel(View<const float> sums, View<T> totals) {
  double total = 0;
  for (int64_t row = lane_index(); row < sums.rows; row += kWarpSize) total += sums.row(row)[blockIdx.x];
  total = warp_reduce(total, Add());
  if (lane_index() == 0) totals.data[blockIdx.x] = static_cast<T>(totals.data[blockIdx.x] + total);
}

__global__ void balance_kernel(View<const float> counts, View<float> frequencies, View<float> bias,
                               float tokens, float even_count, float rate) {
  const auto [row, expert] = pack_position(blockIdx.x, threadIdx.x, counts.columns, 1);
  if (row > 0) return;
  const float count = counts.data[expert];
  if (frequencies.data != nullptr) frequencies.data[expert] = __fdiv_rn(count, tokens);
  if (bias.data != nullptr && count < even_count) bias.data[expert] += rate;
  if (bias.data != nullptr && count > even_count) bias.data[expert] -= rate;
}

int64_t blocks_for(const ops::RouterInputs& in, const Gpu& gpu) {
  return std::min(in.logits.rows, 16 * int64_t{gpu.multiprocessors});
}

Geometry geometry_for(const ops::RouterInputs& in, int arrays, const Gpu& gpu) {
  STRATA_CHECK(in.logits.columns <= ops::RouterPolicy::kMostExperts && in.policy.chosen <= kWarpSize);
  return {grid_of(blocks_for(in, gpu)), dim3(kWarpSize), arrays * in.logits.columns * sizeof(float)};
}

Tensor take_sums(const ops::Route& op, const Gpu& gpu, ScratchSpace& scratch) {
  return scratch.take(DType::f32, blocks_for(op.in, gpu), op.totals.columns);
}

Tensor take_sums(const ops::RouteBackward& op, const Gpu& gpu, ScratchSpace& scratch) {
  return scratch.take(DType::f32, blocks_for(op.in, gpu), kBackwardSums * op.in.logits.columns);
}

template <typename T>
void add_columns(const ConstTensor& sums, const Tensor& totals, cudaStream_t stream) {
  if (totals.empty()) return;
  launch("router_sums", add_columns_kernel<T>, {grid_of(totals.columns), dim3(kWarpSize)}, stream, sums,
         totals);
}

}  // namespace

void run(const ops::Route& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const Tensor sums = take_sums(op, context.gpu, scratch);
  launch("route", route_kernel, geometry_for(op.in, kRouteArrays, context.gpu), context.stream, op.in,
         AnyVector(op.choice_bias), op.experts, op.weights, sums);
  add_columns<double>(sums, op.totals, context.stream);
}

void run(const ops::RouteBackward& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const Tensor sums = take_sums(op, context.gpu, scratch);
  with_element(op.d_logits.dtype, [&]<typename T>(Access<T, 1>) {
    launch("route_backward", route_backward_kernel<T>, geometry_for(op.in, kBackwardArrays, context.gpu),
           context.stream, op.in, op.experts, op.d_weights, op.imbalance_weight, op.d_logits, sums);
  });
  for (int64_t part = 0; const Tensor& totals : {op.d_logit_bias, op.d_expert_scale, op.counts})
    add_columns<float>(sums.slice_columns(part_of(sums.columns, kBackwardSums, part++)), totals,
                       context.stream);
}

void run(const ops::Balance& op, const LaunchContext& context) {
  launch("balance", balance_kernel, thread_per_pack(1, op.counts.columns, 1), context.stream, op.counts,
         op.frequencies, op.bias, op.tokens, op.even_count, op.rate);
}

int64_t scratch_bytes(const ops::Route& op, const Gpu& gpu) {
  ScratchSpace scratch;
  take_sums(op, gpu, scratch);
  return scratch.used_bytes();
}

int64_t scratch_bytes(const ops::RouteBackward& op, const Gpu& gpu) {
  ScratchSpace scratch;
  take_sums(op, gpu, scratch);
  return scratch.used_bytes();
}

void preload_router() {
  preload(route_kernel);
  preload(route_backward_kernel<float>);
  preload(route_backward_kernel<Bf16>);
  preload(add_columns_kernel<float>);
  preload(add_columns_kernel<double>);
  preload(balance_kernel);
}

}  // namespace strata::cuda
