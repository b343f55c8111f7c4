#pragma once

// The kernels of a mixture of experts, under the rules of core/ops.h. Of E experts each token chooses k.
//
// A *route* is one of those choices, numbered token * k + slot. The routes to a rank's experts are sorted by
// expert, and a route's place in that order is its *row*. How many rows each expert has is known only on the
// device, so the host never waits for it.

#include <cstdint>

#include "core/quantized.h"
#include "core/range.h"
#include "core/tensor.h"

namespace strata::ops {

constexpr int32_t kNoExpert = -1;

struct RouterPolicy {
  static constexpr int64_t kMostExperts = 1024, kMostChosen = 32;
  enum class Scores : uint8_t { softmax, sigmoid };

  Scores scores = Scores::softmax;
  int64_t chosen = 1;         // k
  bool renormalises = false;  // the k weights are divided by their sum + 1e-20
  float scale = 1;            // and then multiplied by this

  // The experts form equal runs, and only those of the best `kept_groups` may be chosen. A run counts as the
  // sum of its two best experts. The kept runs have at least k experts.
  int64_t groups = 1;
  int64_t kept_groups = 1;
};

// scores = softmax or sigmoid of (logits + logit_bias), in fp32. A token's *probabilities* are its scores,
// divided by their sum + 1e-20 if they are sigmoids, and its *imbalance* is E * sum(frequencies *
// probabilities).
struct RouterInputs {
  RouterPolicy policy;
  ConstTensor logits;        // [T, E] fp32
  ConstTensor logit_bias;    // [E], optional
  ConstTensor expert_scale;  // [E], optional: multiplies that expert's final weights
  ConstTensor frequencies;   // [E] fp32, optional: without them the imbalance is 0
  int64_t real_tokens = 0;   // later ones choose kNoExpert with weight 0, and count nowhere
};

// Chooses each token's best k by score + choice_bias, the best first, and weighs them by their scores. A tie
// goes to the lower number. Whatever the logits are, NaN included, a token's experts are k different ones.
struct Route {
  RouterInputs in;
  ConstTensor choice_bias;  // [E] fp32, optional
  Tensor experts;           // [T, k] i32
  Tensor weights;           // [T, k] fp32
  Tensor totals;            // [E + 1] f64, optional: += each expert's tokens, then the tokens' imbalances
};

// The gradient of sum(d_weights * weights) + imbalance_weight * the tokens' imbalances.
struct RouteBackward {
  RouterInputs in;
  ConstTensor experts;
  ConstTensor d_weights;  // [T, k] fp32
  float imbalance_weight = 0;
  Tensor d_logits;  // [T, E], in the working dtype

  // These are [E] fp32, each optional, and are added to.
  Tensor d_logit_bias, d_expert_scale;
  Tensor counts;  // of each expert's tokens
};

// What follows a step, from its counts. Every back end performs exactly these fp32 operations:
//   frequencies = counts / tokens
//   bias = bias + rate if counts < even_count, and bias - rate if counts > even_count
struct Balance {
  ConstTensor counts;        // [n] fp32
  Tensor frequencies, bias;  // [n] fp32, each optional
  float tokens = 1;
  float even_count = 0;
  float rate = 0;
};

// Sorts the routes to this rank's n experts by their places, and those of one expert by their numbers.
struct SortRoutes {
  ConstTensor experts;  // [T, k] i32, or kNoExpert
  ConstTensor places;   // [E] i32: from 0 to n - 1, or kNoExpert for another rank's
  Tensor offsets;       // [n + 1] i32, from 0: place p has the rows [offsets[p], offsets[p + 1])
  Tensor routes;        // [at least offsets[n]] i32: of each row. Further elements are left alone
  Tensor rows;          // [T, k] i32: of each route, or -1
};

// The rows that an op works on: those of some neighbouring experts that lie in a window. There may be none.
// A *matrix of rows* is [window.count, any], and has row r at r - window.first. Its other rows are neither
// written nor have any effect, and may hold NaN.
struct ExpertRows {
  ConstTensor offsets;  // [experts + 1] i32: a part of those of SortRoutes
  ConstTensor routes;   // all those of SortRoutes
  int64_t chosen = 1;   // k
  Range window;
  int64_t expected = 0;  // how many rows an even router would give. It bears only on speed

  int64_t experts() const { return offsets.columns - 1; }
};

// y (+)= scale * x weight[e]^T + bias[e], for each row with its expert e. `backward`: y (+)= scale * x
// weight[e].
struct GroupedLinear {
  ExpertRows rows;
  ConstTensor x;         // a matrix of rows, [.., in]; backward [.., out]
  bool gathers = false;  // x has T rows instead, and each route takes its token's
  ConstTensor weight;    // [experts * out, in], contiguous
  ConstTensor bias;      // [experts * out], optional; never backward
  bool backward = false;
  float scale = 1;
  Tensor y;  // a matrix of rows, [.., out]; backward [.., in]
  bool accumulate = false;
  QuantizedWeight quantized;  // optional
};

// dweight[e] (+)= dy^T x and dbias[e] (+)= the column sums of dy, over the rows of expert e.
struct GroupedLinearBackwardWeights {
  ExpertRows rows;
  ConstTensor dy, x;                           // matrices of rows, [.., out] and [.., in]
  bool gathers_dy = false, gathers_x = false;  // as in GroupedLinear; not both
  Tensor dweight;                              // [experts * out, in] fp32, contiguous
  Tensor dbias;                                // [experts * out] fp32, optional
  ConstTensor weights;      // [T, k] fp32, optional: multiply the rows of dy, in dbias only
  bool accumulate = false;  // if not, an expert without rows gets zeros
};

// f(gate, up): silu(gate) * up, or gelu_tanh(gate) * up. `clamped` is gpt-oss's: with g = min(gate, limit)
// and u = clamp(up, -limit, limit), it is (u + 1) * g * sigmoid(alpha * g). At a limit the gradient still
// passes.
struct ExpertCurve {
  enum class Kind : uint8_t { silu, gelu_tanh, clamped };

  Kind kind = Kind::silu;
  float limit = 0, alpha = 0;
};

struct ExpertActivation {
  ExpertRows rows;
  ExpertCurve curve;
  ConstTensor x;  // a matrix of rows, [gate | up]
  Tensor y;       // a matrix of rows, half as wide
};

// A route adds w * (f(x) down^T + bias) to its token, whose gradient is d_tokens. With dy = d_tokens down:
//   dx = w * dy * f'(x)
//   weighted = w * f(x), which gives the gradient of `down`
//   d_weights = the sum of dy * f(x), and of d_tokens * bias
struct ExpertActivationBackward {
  ExpertRows rows;
  ExpertCurve curve;
  ConstTensor x, dy;    // matrices of rows, shaped as ExpertActivation's x and y
  ConstTensor weights;  // [T, k] fp32: w
  Tensor dx;            // shaped as x
  Tensor weighted;      // shaped as dy, which it may be
  Tensor d_weights;     // [T, k] fp32. Other routes are left alone

  ConstTensor bias;      // [experts * width], optional
  ConstTensor d_tokens;  // [T, width], with a bias
};

// y[t] (+)= the sum of weight * x[row], over those of token t's routes that are among `rows`. A back end that
// does it in a pair with the GroupedLinear that gives x may leave x unwritten.
struct CombineRoutes {
  ExpertRows rows;
  ConstTensor row_of_route;  // [T, k] i32: SortRoutes::rows
  ConstTensor x;             // a matrix of rows, [.., width]
  ConstTensor weights;       // [T, k] fp32; empty: ones
  Tensor y;                  // [T, width]
  bool accumulate = false;   // if not, a token without such a route gets zeros
};

// y[t] (+)= factors[t] * x[t], and dots[t] = the sum of x[t] * other[t].
struct ScaleRows {
  ConstTensor x;        // [T, width]
  ConstTensor factors;  // [T, 1] fp32
  Tensor y;
  bool accumulate = false;
  ConstTensor other;  // shaped as x, optional
  Tensor dots;        // [T, 1] fp32, with `other`
};

}  // namespace strata::ops
