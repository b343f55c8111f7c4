// The checks of the ops that work token by token, before and after the experts.

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/expert_checks.h"
#include "core/conformance/expert_reference.h"
#include "core/conformance/reference.h"
#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

// Two logits are equal or clearly apart, and none is another's negative, whose sigmoids would add up to 1.
Fill logit_fill(const RouterCase& c, int64_t real_tokens) {
  return [=](int64_t index, double random) -> double {
    using Limits = std::numeric_limits<double>;
    const int64_t t = index / c.experts;
    if (t >= real_tokens) return Limits::quiet_NaN();
    if (c.logits == Logits::equal) return static_cast<double>(t);
    if (c.logits == Logits::not_finite && (t % 2 == 0 || random > 0.4))
      return std::array{Limits::quiet_NaN(), -Limits::infinity(), Limits::infinity()}[t / 2 % 3];
    return std::round(24 * random) * (c.logits == Logits::steep ? 5 : 0.125) + 0x1p-5;
  };
}

struct RouterOperands {
  RouterOperands(Trial& trial, const RouterCase& c)
      : policy(c.policy),
        real_tokens(trial.setting().tokens - c.padding),
        logits(trial.per_token("logits", DType::f32, c.experts, logit_fill(c, real_tokens),
                               trial.setting().layout)) {
    if (!c.has_optional) return;
    const DType dtype = trial.setting().dtype;
    logit_bias = trial.matrix("logit_bias", dtype, 1, c.experts,
                              [](int64_t, double random) { return std::round(8 * random) / 8; });
    expert_scale = trial.matrix("expert_scale", dtype, 1, c.experts, uniform(0.5, 1));
    const double even = static_cast<double>(policy.chosen) / static_cast<double>(c.experts);
    frequencies = trial.matrix("frequencies", DType::f32, 1, c.experts, uniform(even, even));
  }

  reference::RouterValues values() const {
    return {policy,     logits.values(), logit_bias.values(), expert_scale.values(), frequencies.values(),
            real_tokens};
  }
  ops::RouterInputs tensors() const {
    return {policy, logits, logit_bias, expert_scale, frequencies, real_tokens};
  }

  ops::RouterPolicy policy;
  int64_t real_tokens;
  Operand logits, logit_bias, expert_scale, frequencies;
};

// A vector that is added to. It starts with whole numbers, so counts stay exact.
Operand running_total(Trial& trial, const std::string& name, DType dtype, Expected added) {
  const Operand output = trial.matrix(name, dtype, 1, added.columns,
                                      [](int64_t, double random) { return std::round(2 * random); });
  const Matrix initial = output.values();
  for (int64_t i = 0; i < added.columns; ++i) {
    const double rounding = added(0, i).error == 0 ? 0 : sum_error(trial.setting().tokens);
    added(0, i) += {initial(0, i), rounding * std::abs(initial(0, i))};
  }
  trial.expect(name, output, std::move(added));
  return output;
}

// Each real token has different experts, in no order.
Operand any_experts(Trial& trial, int64_t experts, int64_t chosen, int64_t real_tokens, bool same) {
  std::set<int64_t> taken;
  return trial.per_token(
      "experts", DType::i32, chosen,
      [&](int64_t index, double) -> double {
        if (index / chosen >= real_tokens) return ops::kNoExpert;
        if (index % chosen == 0) taken.clear();
        auto expert = static_cast<int64_t>(random_bits(1, same ? index % chosen : index) % experts);
        while (!taken.insert(expert).second) expert = (expert + 1) % experts;
        return static_cast<double>(expert);
      },
      trial.setting().layout);
}

void require_different_experts(const Matrix& experts, int64_t count) {
  for (int64_t t = 0; t < experts.rows; ++t) {
    const std::set<double> own(&experts(t, 0), &experts(t, 0) + experts.columns);
    if (std::ssize(own) < experts.columns || *own.begin() < 0 || *own.rbegin() >= static_cast<double>(count))
      throw Error("experts[{}] are not {} different ones of {}.", t, experts.columns, count);
  }
}

// Nothing that a kernel could mean.
double stale_index(int64_t /*index*/, double /*random*/) {
  return -7;
}

}  // namespace

void check_route(Trial& trial, const RouterCase& c) {
  const RouterOperands in(trial, c);
  const Layout layout = trial.setting().layout;
  const Operand choice_bias = c.has_choice_bias
                                  ? trial.matrix("choice_bias", DType::f32, 1, c.experts, uniform(0.3, -0.5))
                                  : Operand{};
  const Operand experts = trial.per_token("experts", DType::i32, c.policy.chosen, stale_index, layout);
  const Operand weights = trial.per_token("weights", DType::f32, c.policy.chosen, poison(), layout);
  Operand totals;
  if (c.logits == Logits::not_finite) {
    trial.expect_that(experts, [&](const Matrix& chosen) { require_different_experts(chosen, c.experts); });
    trial.expect("weights", weights, {});
  } else {
    const Matrix chosen = reference::choose_experts(in.values(), choice_bias.values());
    reference::RouteResults expected = reference::route(in.values(), chosen);
    trial.expect("experts", experts, reference::exactly(chosen));
    trial.expect("weights", weights, std::move(expected.weights));
    if (c.has_optional) totals = running_total(trial, "totals", DType::f64, std::move(expected.totals));
  }
  trial.run([&] { return std::vector<Op>{ops::Route{in.tensors(), choice_bias, experts, weights, totals}}; });
}

void check_route_backward(Trial& trial, const RouterCase& c) {
  constexpr float kImbalanceWeight = 0.3F;
  const RouterOperands in(trial, c);
  const int64_t chosen = c.policy.chosen;
  const Operand experts = any_experts(trial, c.experts, chosen, in.real_tokens, false);
  const Operand d_weights = trial.per_token(
      "d_weights", DType::f32, chosen,
      [&](int64_t index, double random) { return index / chosen < in.real_tokens ? random : poison()(0, 0); },
      trial.setting().layout);
  reference::RouteGradients expected =
      reference::route_backward(in.values(), experts.values(), d_weights.values(), kImbalanceWeight);
  const Operand d_logits = per_token_output(trial, "d_logits", std::move(expected.d_logits));
  Operand d_logit_bias, d_expert_scale, counts;
  if (c.has_optional) {
    d_logit_bias = running_total(trial, "d_logit_bias", DType::f32, std::move(expected.d_logit_bias));
    d_expert_scale = running_total(trial, "d_expert_scale", DType::f32, std::move(expected.d_expert_scale));
    counts = running_total(trial, "counts", DType::f32, std::move(expected.counts));
  }
  trial.run([&] {
    return std::vector<Op>{ops::RouteBackward{in.tensors(), experts, d_weights, kImbalanceWeight, d_logits,
                                              d_logit_bias, d_expert_scale, counts}};
  });
}

void check_balance(Trial& trial, const BalanceCase& c) {
  constexpr float kTokens = 37, kEvenCount = 5, kRate = 1e-3F;
  const Operand counts = trial.token_vector(
      "counts", DType::f32, [](int64_t index, double) { return static_cast<double>(index * 5 % 11); });
  const Operand frequencies =
      c.frequencies ? trial.token_vector("frequencies", DType::f32, poison()) : Operand{};
  const Operand bias = c.bias ? trial.token_vector("bias", DType::f32, uniform(0.1)) : Operand{};
  const Matrix tallies = counts.values();
  Matrix shares = tallies, moved = bias.values();
  for (int64_t i = 0; i < tallies.columns; ++i) {
    shares(0, i) = static_cast<float>(tallies(0, i)) / kTokens;
    if (c.bias && tallies(0, i) != kEvenCount)
      moved(0, i) = static_cast<float>(moved(0, i)) + (tallies(0, i) < kEvenCount ? kRate : -kRate);
  }
  if (c.frequencies) trial.expect("frequencies", frequencies, reference::exactly(shares));
  if (c.bias) trial.expect("bias", bias, reference::exactly(moved));
  trial.run([&] {
    return std::vector<Op>{ops::Balance{counts, frequencies, bias, kTokens, kEvenCount, kRate}};
  });
}

void check_sort_routes(Trial& trial, const SortCase& c) {
  const int64_t tokens = trial.setting().tokens;
  const Operand experts = any_experts(trial, c.experts, c.chosen, tokens - c.padding, c.same_choices);
  const Operand places = trial.matrix("places", DType::i32, 1, c.experts, [&](int64_t expert, double) {
    const int64_t place = (expert * 1031 + 2) % c.experts;  // a prime, so this is a permutation
    return static_cast<double>(place < c.held ? place : ops::kNoExpert);
  });
  const Operand offsets = trial.matrix("offsets", DType::i32, 1, c.held + 1, stale_index);
  const Operand routes =
      trial.matrix("routes", DType::i32, 1, tokens * std::min(c.chosen, c.held), stale_index);
  const Operand rows = trial.per_token("rows", DType::i32, c.chosen, stale_index, trial.setting().layout);

  const Matrix chosen = experts.values(), place_of = places.values();
  Matrix starts(1, c.held + 1), sorted = routes.values(), row_of(tokens, c.chosen);
  std::ranges::fill(row_of.cells, -1);
  int64_t row = 0;
  for (int64_t place = 0; place < c.held; ++place) {
    for (int64_t route = 0; route < (tokens - c.padding) * c.chosen; ++route) {
      if (place_of(0, static_cast<int64_t>(chosen.cells[route])) != static_cast<double>(place)) continue;
      sorted(0, row) = static_cast<double>(route);
      row_of.cells[route] = static_cast<double>(row++);
    }
    starts(0, place + 1) = static_cast<double>(row);
  }
  trial.expect("offsets", offsets, reference::exactly(starts));
  trial.expect("routes", routes, reference::exactly(sorted));
  trial.expect("rows", rows, reference::exactly(row_of));
  trial.run([&] { return std::vector<Op>{ops::SortRoutes{experts, places, offsets, routes, rows}}; });
}

void check_scale_rows(Trial& trial, const ScaleRowsCase& c) {
  const Layout layout = trial.setting().layout;
  const Operand x = trial.per_token("x", c.width, uniform());
  const Operand factors = trial.per_token("factors", DType::f32, 1, uniform(), layout);
  const Operand y = trial.per_token("y", c.width, c.accumulate ? uniform() : poison());
  const Operand other = c.dots ? trial.per_token("other", c.width, uniform()) : Operand{};
  const Operand dots = c.dots ? trial.per_token("dots", DType::f32, 1, poison(), layout) : Operand{};

  const Matrix input = x.values(), factor = factors.values(), earlier = y.values(), second = other.values();
  Expected scaled(input.rows, c.width), sums(input.rows, 1);
  for (int64_t t = 0; t < input.rows; ++t) {
    for (int64_t i = 0; i < c.width; ++i) {
      reference::add_term(scaled(t, i), {factor(t, 0) * input(t, i)}, 2);
      if (c.accumulate) reference::add_term(scaled(t, i), {earlier(t, i)}, 2);
      if (c.dots) reference::add_term(sums(t, 0), {input(t, i) * second(t, i)}, c.width);
    }
  }
  trial.expect("y", y, std::move(scaled));
  if (c.dots) trial.expect("dots", dots, std::move(sums));
  trial.run([&] { return std::vector<Op>{ops::ScaleRows{x, factors, y, c.accumulate, other, dots}}; });
}

}  // namespace strata::conformance
