#include "core/conformance/expert_reference.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "core/conformance/reference.h"
#include "core/error.h"

namespace strata::conformance::reference {
namespace {

constexpr Bounded kRouterEpsilon{1e-20, 1e-27};

// A GPU's quick division is off by a few roundings, and a tiny result may become zero.
Bounded after_rounding(double value, double error) {
  return {value, error + 4 * kFp32Rounding * std::abs(value) + std::numeric_limits<float>::min()};
}

Bounded sum_all(const std::vector<Bounded>& terms) {
  Bounded sum;
  for (const Bounded& term : terms) add_term(sum, term, std::ssize(terms));
  return sum;
}

bool has_sigmoids(const RouterValues& in) {
  return in.policy.scores == ops::RouterPolicy::Scores::sigmoid;
}

std::vector<Bounded> scores_of(const RouterValues& in, int64_t t) {
  const int64_t count = in.logits.columns;
  std::vector<double> logits(count);
  for (int64_t e = 0; e < count; ++e)
    logits[e] = in.logits(t, e) + (in.logit_bias.empty() ? 0 : in.logit_bias(0, e));
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);

  std::vector<Bounded> scores;
  for (const double logit : logits) {
    const double score = has_sigmoids(in) ? 1 / (1 + std::exp(-logit)) : std::exp(logit - largest) / total;
    const double error = sum_error(count) + 4 * kFp32Rounding * (std::abs(logit) + std::abs(largest));
    scores.push_back(after_rounding(score, score * error));
  }
  return scores;
}

// The `count` best of the candidates, the best first.
std::vector<int64_t> best_of(std::vector<int64_t> candidates, const std::vector<Bounded>& keys,
                             int64_t count) {
  std::ranges::sort(candidates, [&](int64_t a, int64_t b) {
    return keys[a].value != keys[b].value ? keys[a].value > keys[b].value : a < b;
  });
  for (int64_t i = 0; i < count && i + 1 < std::ssize(candidates); ++i) {
    const Bounded &a = keys[candidates[i]], &b = keys[candidates[i + 1]];
    if (a.value != b.value && a.value - b.value < (a.error + b.error) / 2)
      throw Error("The case leaves it to rounding whether {} or {} is better.", a.value, b.value);
  }
  candidates.resize(count);
  return candidates;
}

std::vector<int64_t> numbers_in(Range range) {
  std::vector<int64_t> numbers(range.count);
  std::iota(numbers.begin(), numbers.end(), range.first);
  return numbers;
}

// One token's forward pass, given its experts.
struct WeighedToken {
  WeighedToken(const RouterValues& in, const Matrix& all_experts, int64_t t) : scores(scores_of(in, t)) {
    std::vector<Bounded> chosen_scores;
    for (int64_t slot = 0; slot < in.policy.chosen; ++slot) {
      experts.push_back(static_cast<int64_t>(all_experts(t, slot)));
      chosen_scores.push_back(scores[experts.back()]);
      expert_scales.push_back({in.expert_scale.empty() ? 1 : in.expert_scale(0, experts.back())});
    }
    if (in.policy.renormalises) chosen_sum = sum_all(chosen_scores) + kRouterEpsilon;
    for (const Bounded& score : chosen_scores) shares.push_back(score / chosen_sum);

    if (has_sigmoids(in)) score_sum = sum_all(scores) + kRouterEpsilon;
    const int64_t count = std::ssize(scores);
    for (int64_t e = 0; e < count && !in.frequencies.empty(); ++e) {
      add_term(imbalance, Bounded{static_cast<double>(count) * in.frequencies(0, e)} * scores[e] / score_sum,
               count);
    }
  }

  std::vector<Bounded> scores;
  std::vector<int64_t> experts;
  std::vector<Bounded> shares, expert_scales;  // of each slot; a share is the weight before it is scaled
  Bounded chosen_sum{1}, score_sum{1}, imbalance;
};

}  // namespace

Bounded operator+(const Bounded& a, const Bounded& b) {
  return after_rounding(a.value + b.value, a.error + b.error);
}

Bounded operator-(const Bounded& a, const Bounded& b) {
  return after_rounding(a.value - b.value, a.error + b.error);
}

Bounded operator*(const Bounded& a, const Bounded& b) {
  return after_rounding(a.value * b.value, a.error * std::abs(b.value) + b.error * std::abs(a.value));
}

Bounded operator/(const Bounded& a, const Bounded& b) {
  const double quotient = a.value / b.value;
  return after_rounding(quotient, (a.error + b.error * std::abs(quotient)) / std::abs(b.value));
}

void add_term(Bounded& sum, const Bounded& term, int64_t terms) {
  sum += {term.value, term.error + sum_error(terms) * std::abs(term.value)};
}

Matrix choose_experts(const RouterValues& in, const Matrix& choice_bias) {
  const ops::RouterPolicy& policy = in.policy;
  const int64_t count = in.logits.columns, group_size = count / policy.groups;
  Matrix experts(in.logits.rows, policy.chosen);
  std::ranges::fill(experts.cells, ops::kNoExpert);
  for (int64_t t = 0; t < in.real_tokens; ++t) {
    std::vector<Bounded> keys = scores_of(in, t);
    for (int64_t e = 0; e < count && !choice_bias.empty(); ++e)
      keys[e] = keys[e] + Bounded{choice_bias(0, e)};

    std::vector<Bounded> group_keys(policy.groups);
    for (int64_t group = 0; group < policy.groups; ++group) {
      std::vector<Bounded> members(&keys[group * group_size], &keys[group * group_size] + group_size);
      std::ranges::sort(members, std::greater(), &Bounded::value);
      group_keys[group] = group_size > 1 ? members[0] + members[1] : members[0];
    }
    std::vector<int64_t> candidates;
    for (const int64_t group : best_of(numbers_in({0, policy.groups}), group_keys, policy.kept_groups))
      std::ranges::copy(numbers_in({group * group_size, group_size}), std::back_inserter(candidates));
    std::ranges::copy(best_of(candidates, keys, policy.chosen), &experts(t, 0));
  }
  return experts;
}

RouteResults route(const RouterValues& in, const Matrix& experts) {
  const int64_t count = in.logits.columns;
  RouteResults result{{experts.rows, experts.columns}, {1, count + 1}};
  for (int64_t t = 0; t < in.real_tokens; ++t) {
    const WeighedToken token(in, experts, t);
    for (int64_t slot = 0; slot < experts.columns; ++slot) {
      result.weights(t, slot) = token.shares[slot] * Bounded{in.policy.scale} * token.expert_scales[slot];
      result.totals(0, token.experts[slot]).value += 1;
    }
    add_term(result.totals(0, count), token.imbalance, in.real_tokens);
  }
  return result;
}

RouteGradients route_backward(const RouterValues& in, const Matrix& experts, const Matrix& d_weights,
                              double imbalance_weight) {
  const int64_t count = in.logits.columns, chosen = experts.columns;
  RouteGradients result{{experts.rows, count}, {1, count}, {1, count}, {1, count}};
  for (int64_t t = 0; t < in.real_tokens; ++t) {
    const WeighedToken token(in, experts, t);
    std::vector<Bounded> d_scores(count), d_shares;

    Bounded d_chosen_sum;
    for (int64_t slot = 0; slot < chosen; ++slot) {
      const Bounded scaled = Bounded{d_weights(t, slot)} * Bounded{in.policy.scale};
      add_term(result.d_expert_scale(0, token.experts[slot]), scaled * token.shares[slot], in.real_tokens);
      result.counts(0, token.experts[slot]).value += 1;
      d_shares.push_back(scaled * token.expert_scales[slot]);
      if (in.policy.renormalises) add_term(d_chosen_sum, d_shares[slot] * token.shares[slot], chosen);
    }
    for (int64_t slot = 0; slot < chosen; ++slot)
      d_scores[token.experts[slot]] = (d_shares[slot] - d_chosen_sum) / token.chosen_sum;

    for (int64_t e = 0; e < count && !in.frequencies.empty(); ++e) {
      Bounded slope{static_cast<double>(count) * in.frequencies(0, e)};
      if (has_sigmoids(in)) slope = (slope - token.imbalance) / token.score_sum;
      d_scores[e] = d_scores[e] + Bounded{imbalance_weight} * slope;
    }

    Bounded mean;
    for (int64_t e = 0; e < count; ++e) add_term(mean, d_scores[e] * token.scores[e], count);
    for (int64_t e = 0; e < count; ++e) {
      const Bounded& score = token.scores[e];
      result.d_logits(t, e) =
          score * (has_sigmoids(in) ? d_scores[e] * (Bounded{1} - score) : d_scores[e] - mean);
      add_term(result.d_logit_bias(0, e), result.d_logits(t, e), in.real_tokens);
    }
  }
  return result;
}

CurveResults expert_curve(const ops::ExpertCurve& curve, const Matrix& x) {
  using Kind = ops::ExpertCurve::Kind;
  const int64_t width = x.columns / 2;
  if (curve.kind != Kind::clamped) {
    const auto kind = curve.kind == Kind::silu ? ops::ActivationKind::silu : ops::ActivationKind::gelu_tanh;
    Matrix ones(x.rows, width);
    std::ranges::fill(ones.cells, 1);
    return {activation(kind, x, width), activation_backward(kind, x, ones)};
  }
  const double limit = curve.limit;
  CurveResults result{{x.rows, width}, {x.rows, x.columns}};
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t i = 0; i < width; ++i) {
      const double gate = std::min(x(row, i), limit), up = x(row, width + i), z = curve.alpha * gate;
      const Bounded sigmoid{1 / (1 + std::exp(-z)), 32 * kFp32Rounding};
      const Bounded factor = Bounded{std::clamp(up, -limit, limit)} + Bounded{1};
      result.values(row, i) = factor * Bounded{gate} * sigmoid;
      if (x(row, i) <= limit)
        result.slopes(row, i) = factor * (sigmoid + Bounded{z} * sigmoid * (Bounded{1} - sigmoid));
      if (std::abs(up) <= limit) result.slopes(row, width + i) = Bounded{gate} * sigmoid;
    }
  }
  return result;
}

}  // namespace strata::conformance::reference
