#pragma once

// As reference.h, for the ops of core/expert_ops.h. Plain sums over rows are written out in their
// checks.

#include <cstdint>

#include "core/conformance/matrix.h"
#include "core/ops.h"

namespace strata::conformance::reference {

// fp32 arithmetic on numbers that already have errors.
Bounded operator+(const Bounded& a, const Bounded& b);
Bounded operator-(const Bounded& a, const Bounded& b);
Bounded operator*(const Bounded& a, const Bounded& b);
Bounded operator/(const Bounded& a, const Bounded& b);

// Adds to a sum of `terms` terms, which may be taken in any order.
void add_term(Bounded& sum, const Bounded& term, int64_t terms);

struct RouterValues {
  ops::RouterPolicy policy;
  Matrix logits, logit_bias, expert_scale, frequencies;
  int64_t real_tokens = 0;
};

// Throws an Error if rounding could change a choice.
Matrix choose_experts(const RouterValues& in, const Matrix& choice_bias);

struct RouteResults {
  Expected weights, totals;
};
RouteResults route(const RouterValues& in, const Matrix& experts);

struct RouteGradients {
  Expected d_logits, d_logit_bias, d_expert_scale, counts;
};
RouteGradients route_backward(const RouterValues& in, const Matrix& experts, const Matrix& d_weights,
                              double imbalance_weight);

// f(gate, up) and its two slopes, for x = [gate | up].
struct CurveResults {
  Expected values, slopes;
};
CurveResults expert_curve(const ops::ExpertCurve& curve, const Matrix& x);

}  // namespace strata::conformance::reference
