// Chooses each token's experts, and sorts those choices.

#include <numeric>
#include <utility>

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/router.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostExperts = ops::RouterPolicy::kMostExperts;
constexpr float kEpsilon = 1e-20F;
constexpr float kLowestKey = -1e38F;  // even the sum of two is above minus infinity, which marks the barred

// A number for each expert, and then zeros.
struct PerExpert {
  PerExpert(const ConstTensor& vector, int64_t count, float absent) {
    std::fill_n(values, round_up(count, kLanes), 0.0F);
    if (vector.empty()) {
      std::fill_n(values, count, absent);
    } else {
      decode_floats(vector.data, vector.dtype, count, values);
    }
  }

  HWY_ALIGN float values[kMostExperts];
};

HWY_INLINE float largest_of(const float* values, int64_t count) {
  Vector largest = broadcast(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) largest = hn::Max(largest, load(values + i));
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

// Bars the first of the largest keys, and returns its number. Barred keys fill the last vector.
HWY_INLINE int32_t take_best(float* keys, int64_t count) {
  const Vector largest = broadcast(largest_of(keys, count));
  Vector first = broadcast(kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector numbers = hn::Iota(kFloats, 0) + broadcast(static_cast<float>(i));
    first = hn::Min(first, hn::IfThenElse(load(keys + i) == largest, numbers, first));
  }
  const auto best = static_cast<int32_t>(hn::GetLane(hn::MinOfLanes(kFloats, first)));
  float* around = keys + best / kLanes * kLanes;  // a whole vector, since the next pass loads it as one
  const auto is_best = hn::Iota(kFloats, 0) == broadcast(static_cast<float>(best % kLanes));
  store(hn::IfThenElse(is_best, broadcast(-kInfinity), load(around)), around);
  return best;
}

// Works on one token after another.
class Router {
 public:
  explicit Router(const ops::RouterInputs& in)
      : in_(in),
        count_(in.logits.columns),
        has_sigmoids_(in.policy.scores == ops::RouterPolicy::Scores::sigmoid),
        logit_bias_(in.logit_bias, count_, 0),
        expert_scale_(in.expert_scale, count_, 1),
        frequencies_(in.frequencies, count_, 0) {}

  // Returns the token's imbalance.
  float score(int64_t t) {
    const float* logits = row_of<float>(in_.logits, t);
    for_each_vector(count_, [&](int64_t i, int64_t n) STRATA_INLINE {
      store(first_lanes(load(logits + i, n) + load(logit_bias_.values + i), n, broadcast(-kInfinity)),
            scores_ + i);
    });
    const Vector largest = broadcast(has_sigmoids_ ? 0 : largest_of(scores_, count_));
    Vector sum = zeros(), load_sum = zeros();
    for_each_vector(count_, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector x = load(scores_ + i) - largest;
      const Vector power = hn::Neg(hn::Abs(x));
      const Vector e = hn::IfThenZeroElse(power < broadcast(-100), exponential(power));
      const Vector sigmoid = hn::IfThenElse(x < zeros(), e, broadcast(1)) / (broadcast(1) + e);
      const Vector score = first_lanes(has_sigmoids_ ? sigmoid : e, n, zeros());
      store(score, scores_ + i);
      sum = sum + score;
      load_sum = hn::MulAdd(score, load(frequencies_.values + i), load_sum);
    });
    sum_ = sum_of(sum) + kEpsilon;
    for (int64_t i = 0; i < count_ && !has_sigmoids_; i += kLanes)
      store(load(scores_ + i) / broadcast(sum_), scores_ + i);
    return in_.frequencies.empty() ? 0 : static_cast<float>(count_) * sum_of(load_sum) / sum_;
  }

  void choose(const PerExpert& choice_bias, int32_t* experts, float* weights) const {
    const ops::RouterPolicy& policy = in_.policy;
    HWY_ALIGN float keys[kMostExperts];
    for_each_vector(count_, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector key = load(scores_ + i) + load(choice_bias.values + i), lowest = broadcast(kLowestKey);
      store(first_lanes(hn::IfThenElse(key > lowest, key, lowest), n, broadcast(-kInfinity)), keys + i);
    });
    if (policy.kept_groups < policy.groups) bar_worst_groups(keys);
    for (int64_t slot = 0; slot < policy.chosen; ++slot) experts[slot] = take_best(keys, count_);
    const float divisor = divisor_of(experts);
    for (int64_t slot = 0; slot < policy.chosen; ++slot)
      weights[slot] = scores_[experts[slot]] / divisor * policy.scale * expert_scale_.values[experts[slot]];
  }

  // sums: the gradients of the logit bias and of the expert scale, and the counts, which are added to.
  template <typename T>
  void backward(const ops::RouteBackward& op, int64_t t, float* sums) {
    const ops::RouterPolicy& policy = in_.policy;
    const float imbalance = score(t);
    HWY_ALIGN float d_scores[kMostExperts];
    const float weight = in_.frequencies.empty() ? 0 : op.imbalance_weight / (has_sigmoids_ ? sum_ : 1);
    for (int64_t i = 0; i < count_; i += kLanes) {
      const Vector slope = load(frequencies_.values + i) * broadcast(static_cast<float>(count_));
      store((slope - broadcast(has_sigmoids_ ? imbalance : 0)) * broadcast(weight), d_scores + i);
    }

    const int32_t* experts = row_of<int32_t>(op.experts, t);
    const float divisor = divisor_of(experts);
    float d_shares[ops::RouterPolicy::kMostChosen], d_divisor = 0;
    for (int64_t slot = 0; slot < policy.chosen; ++slot) {
      const int32_t expert = experts[slot];
      const float scaled = row_of<float>(op.d_weights, t)[slot] * policy.scale,
                  share = scores_[expert] / divisor;
      sums[count_ + expert] += scaled * share;
      sums[2 * count_ + expert] += 1;
      d_shares[slot] = scaled * expert_scale_.values[expert];
      if (policy.renormalises) d_divisor += d_shares[slot] * share;
    }
    for (int64_t slot = 0; slot < policy.chosen; ++slot)
      d_scores[experts[slot]] += (d_shares[slot] - d_divisor) / divisor;

    Vector mean = zeros();
    for (int64_t i = 0; i < count_; i += kLanes)
      mean = hn::MulAdd(load(d_scores + i), load(scores_ + i), mean);
    mean = broadcast(sum_of(mean));
    for_each_vector(count_, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector score = load(scores_ + i), d_score = load(d_scores + i);
      const Vector d_logit = score * (has_sigmoids_ ? d_score * (broadcast(1) - score) : d_score - mean);
      store(d_logit, row_of<T>(op.d_logits, t) + i, n);
      store(load(sums + i, n) + d_logit, sums + i, n);
    });
  }

 private:
  float divisor_of(const int32_t* experts) const {
    if (!in_.policy.renormalises) return 1;
    float sum = 0;
    for (int64_t slot = 0; slot < in_.policy.chosen; ++slot) sum += scores_[experts[slot]];
    return sum + kEpsilon;
  }

  void bar_worst_groups(float* keys) const {
    const int64_t groups = in_.policy.groups, size = count_ / groups;
    HWY_ALIGN float group_keys[kMostExperts];
    std::fill_n(group_keys, round_up(groups, kLanes), -kInfinity);
    for (int64_t group = 0; group < groups; ++group) {
      float best = kLowestKey, second = kLowestKey;
      for (const float key : std::span(keys + group * size, size)) {
        second = std::max(second, std::min(best, key));
        best = std::max(best, key);
      }
      group_keys[group] = size > 1 ? best + second : best;
    }
    for (int64_t kept = 0; kept < in_.policy.kept_groups; ++kept) take_best(group_keys, groups);
    for (int64_t group = 0; group < groups; ++group) {
      if (group_keys[group] != -kInfinity) std::fill_n(keys + group * size, size, -kInfinity);
    }
  }

  const ops::RouterInputs& in_;
  int64_t count_;
  bool has_sigmoids_;
  PerExpert logit_bias_, expert_scale_, frequencies_;
  HWY_ALIGN float scores_[kMostExperts];
  float sum_ = 0;  // of the scores, before a softmax divides them by it
};

// Returns the sum of the tokens' imbalances.
double route_tokens(const ops::Route& op, Range tokens) {
  Router router(op.in);
  const PerExpert choice_bias(op.choice_bias, op.in.logits.columns, 0);
  double imbalance = 0;
  for (int64_t t = tokens.first; t < tokens.end(); ++t) {
    int32_t* experts = row_of<int32_t>(op.experts, t);
    float* weights = row_of<float>(op.weights, t);
    if (t < op.in.real_tokens) {
      imbalance += router.score(t);
      router.choose(choice_bias, experts, weights);
    } else {
      std::fill_n(experts, op.experts.columns, ops::kNoExpert);
      std::fill_n(weights, op.weights.columns, 0.0F);
    }
  }
  return imbalance;
}

void route_tokens_backward(const ops::RouteBackward& op, Range tokens, float* sums) {
  Router router(op.in);
  std::fill_n(sums, 3 * op.d_logits.columns, 0.0F);
  with_type(op.d_logits.dtype, [&]<typename T>(T) {
    for (int64_t t = tokens.first; t < tokens.end(); ++t) {
      if (t < op.in.real_tokens) {
        router.backward<T>(op, t, sums);
      } else {
        std::fill_n(row_of<T>(op.d_logits, t), op.d_logits.columns, T{});
      }
    }
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(route_tokens);
HWY_EXPORT(route_tokens_backward);

namespace {

// Each task takes this many tokens, and leaves its share of the sums over tokens in scratch.
constexpr int64_t kRoutedTokens = 128;

int64_t router_tasks(const ops::RouterInputs& in) {
  return divide_up(in.logits.rows, kRoutedTokens);
}

Range tokens_of_task(const ops::RouterInputs& in, int64_t task) {
  return overlap({task * kRoutedTokens, kRoutedTokens}, {0, in.logits.rows});
}

// Calls body(token, slot, expert) for each route that has an expert, in order.
template <typename Body>
void for_each_route(const ConstTensor& experts, const Body& body) {
  for (int64_t t = 0; t < experts.rows; ++t) {
    for (int64_t slot = 0; slot < experts.columns; ++slot) {
      const int32_t expert = experts.as<int32_t>()[t * experts.stride + slot];
      if (expert != ops::kNoExpert) body(t, slot, expert);
    }
  }
}

}  // namespace

int64_t scratch_bytes(const ops::Route& op, int /*threads*/) {
  return router_tasks(op.in) * size_of(DType::f64);
}

void run(const ops::Route& op, const Workers& workers) {
  const int64_t tasks = router_tasks(op.in);
  auto* imbalances = workers.scratch<double>();
  workers.for_each_task(tasks, [&](int64_t task, int) {
    imbalances[task] = HWY_DYNAMIC_DISPATCH(route_tokens)(op, tokens_of_task(op.in, task));
  });
  if (op.totals.empty()) return;
  auto* totals = op.totals.as<double>();
  for_each_route(op.experts, [&](int64_t, int64_t, int32_t expert) { totals[expert] += 1; });
  totals[op.in.logits.columns] += std::accumulate(imbalances, imbalances + tasks, 0.0);
}

int64_t scratch_bytes(const ops::RouteBackward& op, int /*threads*/) {
  return router_tasks(op.in) * 3 * op.in.logits.columns * size_of(DType::f32);
}

void run(const ops::RouteBackward& op, const Workers& workers) {
  const int64_t count = op.in.logits.columns;
  const Tensor shares =
      Tensor::matrix(workers.scratch<std::byte>(), DType::f32, router_tasks(op.in), 3 * count);
  workers.for_each_task(shares.rows, [&](int64_t task, int) {
    HWY_DYNAMIC_DISPATCH(route_tokens_backward)
    (op, tokens_of_task(op.in, task), shares.slice_rows(task, 1).as<float>());
  });
  int64_t first = 0;
  for (const Tensor& sums : {op.d_logit_bias, op.d_expert_scale, op.counts}) {
    if (!sums.empty()) sum_columns(shares.slice_columns(first, count), sums, true, workers);
    first += count;
  }
}

void run(const ops::Balance& op, const Workers& /*workers*/) {
  for (int64_t i = 0; i < op.counts.columns; ++i) {
    const float count = op.counts.as<float>()[i];
    if (!op.frequencies.empty()) op.frequencies.as<float>()[i] = count / op.tokens;
    if (op.bias.empty()) continue;
    if (count < op.even_count) op.bias.as<float>()[i] += op.rate;
    if (count > op.even_count) op.bias.as<float>()[i] -= op.rate;
  }
}

// A counting sort. offsets[p + 1] is first the count of place p, then its next row, and so at last its end.
void run(const ops::SortRoutes& op, const Workers& /*workers*/) {
  const int32_t* places = op.places.as<int32_t>();
  auto* offsets = op.offsets.as<int32_t>();
  std::fill_n(offsets, op.offsets.columns, 0);
  for_each_route(op.experts, [&](int64_t, int64_t, int32_t expert) {
    if (places[expert] != ops::kNoExpert) ++offsets[places[expert] + 1];
  });
  for (int32_t place = 0, start = 0; place + 1 < op.offsets.columns; ++place)
    start += std::exchange(offsets[place + 1], start);
  for (int64_t t = 0; t < op.rows.rows; ++t)
    std::fill_n(op.rows.slice_rows(t, 1).as<int32_t>(), op.rows.columns, -1);
  for_each_route(op.experts, [&](int64_t t, int64_t slot, int32_t expert) {
    if (places[expert] == ops::kNoExpert) return;
    const int32_t row = offsets[places[expert] + 1]++;
    op.routes.as<int32_t>()[row] = static_cast<int32_t>(t * op.experts.columns + slot);
    op.rows.slice_rows(t, 1).as<int32_t>()[slot] = row;
  });
}

}  // namespace strata::cpu
#endif
