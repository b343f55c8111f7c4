#pragma once

// As checks.h, for the ops of core/expert_ops.h. Their trials have no repeats.

#include <cstdint>
#include <optional>
#include <vector>

#include "core/conformance/conformance.h"
#include "core/conformance/trial.h"

namespace strata::conformance {

// router_checks.cpp

enum class Logits : uint8_t {
  spread,     // with some ties
  equal,      // nothing but ties
  steep,      // most scores underflow. Backward only, since rounding would choose among them
  not_finite  // forward only: some or all of a token's are NaN or infinite
};

struct RouterCase {
  int64_t experts = 0;
  ops::RouterPolicy policy;
  int64_t padding = 0;        // tokens, at the end
  bool has_optional = false;  // every optional operand but the choice bias
  bool has_choice_bias = false;
  Logits logits = Logits::spread;
};
void check_route(Trial& trial, const RouterCase& c);
void check_route_backward(Trial& trial, const RouterCase& c);

// The trial's tokens are the vectors' elements.
struct BalanceCase {
  bool frequencies = true;
  bool bias = true;
};
void check_balance(Trial& trial, const BalanceCase& c);

struct SortCase {
  int64_t experts = 0;
  int64_t held = experts;  // by this rank
  int64_t chosen = 1;
  int64_t padding = 0;
  bool same_choices = false;  // of every token
};
void check_sort_routes(Trial& trial, const SortCase& c);

struct ScaleRowsCase {
  int64_t width = 0;
  bool accumulate = false;
  bool dots = false;
};
void check_scale_rows(Trial& trial, const ScaleRowsCase& c);

// expert_checks.cpp

// No count exceeds the trial's tokens, and all rows together do not exceed its routes.
struct RowsCase {
  int64_t chosen = 1;
  std::vector<int32_t> counts;    // of each of the op's experts
  int32_t before = 0, after = 0;  // the rows of an earlier and of a later expert
  std::optional<Range> window;    // by default: all rows, and three more
};

// Each op reads the fields that apply to it. A product goes from `in` columns to `out`, in either direction.
// The other ops are `out` wide, which is [gate | up] forward, and the activation's result backward.
struct ExpertCase {
  RowsCase rows;
  int64_t in = 0;
  int64_t out = 0;
  bool gathers = false;
  bool bias = false;  // with it, the weights' gradient also has the routes' weights if it gathers dy
  bool accumulate = false;
  float scale = 1;  // in a pair, a power of two
  ops::ExpertCurve curve;
  bool apart = false;  // `weighted` is not dy
  bool backward = false;
};
void check_grouped_linear(Trial& trial, const ExpertCase& c);
void check_grouped_linear_backward_weights(Trial& trial, const ExpertCase& c);  // `backward` gathers dy
void check_expert_activation(Trial& trial, const ExpertCase& c);
void check_expert_activation_backward(Trial& trial, const ExpertCase& c);
void check_combine_routes(Trial& trial, const ExpertCase& c);  // `backward` has no weights

// A GroupedLinear in a pair with each of the last three.
void check_activated_pair(Trial& trial, const ExpertCase& c);
void check_activated_pair_backward(Trial& trial, const ExpertCase& c);
void check_combined_pair(Trial& trial, const ExpertCase& c);

// Their parts of kernel_cases and of many_tile_cases.
std::vector<Case> expert_cases(Depth depth);
std::vector<Case> wide_tile_expert_cases();

}  // namespace strata::conformance
