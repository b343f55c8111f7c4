// The checks of the ops that work on the experts' rows. Each stage declares its operands and its expected
// results, and gives its op once the trial runs, so that it serves alone and in a pair.

#include "core/conformance/expert_checks.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/expert_reference.h"
#include "core/conformance/reference.h"
#include "core/error.h"

namespace strata::conformance {
namespace {

using reference::add_term;
using reference::operator*;
using MakeOp = std::function<Op()>;

// Routes as SortRoutes leaves them, and matrices of their rows.
class TrialRows {
 public:
  // A row that the op works on.
  struct Row {
    int64_t index;  // in a matrix of rows
    int64_t expert, token, slot;
  };

  TrialRows(Trial& trial, const RowsCase& c) : trial_(trial), chosen_(c.chosen) {
    const int64_t tokens = trial.setting().tokens;
    std::vector<int32_t> starts{0, c.before};
    for (const int32_t count : c.counts) starts.push_back(starts.back() + count);
    starts.push_back(starts.back() + c.after);
    STRATA_CHECK(starts.back() <= tokens * chosen_);
    window_ = c.window.value_or(Range{0, starts.back() + 3});
    is_used_.resize(window_.count);

    // The rows go round the tokens, a prime number of them at a step.
    std::vector<int64_t> routes(starts.back() + 3, -1), rows(tokens * chosen_, -1);
    for (int64_t place = 0; place + 1 < std::ssize(starts); ++place) {
      STRATA_CHECK(starts[place + 1] - starts[place] <= tokens);
      for (int64_t row = starts[place]; row < starts[place + 1]; ++row) {
        const int64_t token = row * 10007 % tokens;
        routes[row] = token * chosen_ + (token + row / tokens) % chosen_;
      }
      std::sort(routes.begin() + starts[place], routes.begin() + starts[place + 1]);
      for (int64_t row = starts[place]; row < starts[place + 1]; ++row) {
        rows[routes[row]] = row;
        if (place == 0 || place > std::ssize(c.counts) || !window_.holds(row)) continue;
        used_.push_back({row - window_.first, place - 1, routes[row] / chosen_, routes[row] % chosen_});
        is_used_[row - window_.first] = true;
      }
    }
    const auto from = [](const auto& values) {
      return [&values](int64_t index, double) { return static_cast<double>(values[index]); };
    };
    offsets_ = trial.matrix("offsets", DType::i32, 1, std::ssize(starts), from(starts))
                   .slice(1, std::ssize(c.counts) + 1);
    routes_ = trial.matrix("routes", DType::i32, 1, std::ssize(routes), from(routes));
    row_of_route_ = trial.per_token("row_of_route", DType::i32, chosen_, from(rows), trial.setting().layout);
  }

  int64_t experts() const { return offsets_.columns - 1; }
  const std::vector<Row>& used() const { return used_; }
  const Operand& row_of_route() const { return row_of_route_; }

  // The other rows hold NaN, which would spread if they were read.
  Operand input(const std::string& name, int64_t columns, const Fill& fill) const {
    return declare(name, columns, fill, poison());
  }

  // The other rows hold numbers, which would change if they were written.
  Operand output(const std::string& name, int64_t columns, const Fill& fill = poison()) const {
    return declare(name, columns, fill, uniform());
  }

  Operand per_route(const std::string& name) const {
    return trial_.per_token(name, DType::f32, chosen_, uniform(), trial_.setting().layout);
  }

  // What an output should hold, with zeros in the used rows for the caller to fill.
  Expected blank(const Operand& output) const {
    Expected expected = reference::exactly(output.values());
    for (const Row& row : used_) std::fill_n(&expected(row.index, 0), expected.columns, Bounded{});
    return expected;
  }

  // The used rows of `output` may hold anything.
  void leave_open(const Operand& output) const {
    trial_.expect_that(output, [this, before = output.values()](const Matrix& after) {
      for (int64_t row = 0; row < after.rows; ++row) {
        if (!is_used_[row] && !std::equal(&after(row, 0), &after(row, 0) + after.columns, &before(row, 0)))
          throw Error("Row {} of the product was overwritten, but belongs to none of its experts.", row);
      }
    });
  }

  // Only inside Trial::run.
  operator ops::ExpertRows() const { return {offsets_, routes_, chosen_, window_, std::ssize(used_)}; }

 private:
  Operand declare(const std::string& name, int64_t columns, const Fill& used, const Fill& others) const {
    return trial_.matrix(name, trial_.setting().dtype, window_.count, columns, [&](int64_t i, double random) {
      return (is_used_[i / columns] ? used : others)(i, random);
    });
  }

  Trial& trial_;
  int64_t chosen_;
  Range window_;
  std::vector<Row> used_;
  std::vector<bool> is_used_;
  Operand offsets_, routes_, row_of_route_;
};

// A matrix of rows that a stage reads, and what it holds by then.
struct StageInput {
  Operand operand;
  Matrix values = operand.values();
};

// Some values lie right at the curve's limits.
Fill curve_inputs(const ops::ExpertCurve& curve) {
  return [=](int64_t index, double random) {
    if (index % 13 == 5) return 200 * random;
    return curve.limit > 0 && index % 7 == 3 ? std::copysign(double{curve.limit}, random) : 6 * random;
  };
}

struct ProductStage {
  // If `is_exact`, even bf16 holds every result, so the next stage sees the same whether it is rounded or
  // not.
  ProductStage(Trial& trial, const TrialRows& rows, const ExpertCase& c, bool is_exact) {
    const auto fill = [&](double unit) {
      return is_exact ? [=](int64_t, double random) { return std::round(1.4 * random) * unit; } : uniform();
    };
    const DType dtype = trial.setting().dtype;
    const Operand x = c.gathers ? trial.per_token("x", c.in, fill(1)) : rows.input("x", c.in, fill(1));
    const Operand weight = trial.contiguous_matrix(
        "weight", dtype, rows.experts() * (c.backward ? c.in : c.out), c.backward ? c.out : c.in, fill(0.25));
    const Operand bias =
        c.bias && !c.backward ? trial.matrix("bias", dtype, 1, rows.experts() * c.out, fill(1)) : Operand{};
    y = rows.output("product", c.out, c.accumulate ? fill(1) : poison());

    const Matrix input = x.values(), weights = weight.values(), biases = bias.values(), earlier = y.values();
    const double error = sum_error(c.in);
    expected = rows.blank(y);
    for (const TrialRows::Row& row : rows.used()) {
      for (int64_t o = 0; o < c.out; ++o) {
        Bounded& sum = expected(row.index, o);
        const auto add = [&](double term) { sum += {term, is_exact ? 0 : error * std::abs(term)}; };
        for (int64_t i = 0; i < c.in; ++i) {
          add(c.scale * input(c.gathers ? row.token : row.index, i) *
              (c.backward ? weights(row.expert * c.in + i, o) : weights(row.expert * c.out + o, i)));
        }
        if (!biases.empty()) add(biases(0, row.expert * c.out + o));
        if (c.accumulate) add(earlier(row.index, o));
      }
    }
    op = [=, &rows, y = y] {
      return ops::GroupedLinear{rows, x, c.gathers, weight, bias, c.backward, c.scale, y, c.accumulate};
    };
  }

  StageInput result() const {
    StageInput result{y};
    std::ranges::transform(expected.cells, result.values.cells.begin(), &Bounded::value);
    return result;
  }

  Operand y;
  Expected expected;
  MakeOp op;
};

MakeOp activation_stage(Trial& trial, const TrialRows& rows, const ExpertCase& c, const StageInput& x) {
  const Operand y = rows.output("y", c.out / 2);
  const Expected values = reference::expert_curve(c.curve, x.values).values;
  Expected expected = rows.blank(y);
  for (const TrialRows::Row& row : rows.used())
    std::copy_n(&values(row.index, 0), y.columns, &expected(row.index, 0));
  trial.expect("y", y, std::move(expected));
  return [=, &rows] { return ops::ExpertActivation{rows, c.curve, x.operand, y}; };
}

MakeOp activation_backward_stage(Trial& trial, const TrialRows& rows, const ExpertCase& c,
                                 const StageInput& dy) {
  const int64_t width = c.out;
  const Operand x = rows.input("raised", 2 * width, curve_inputs(c.curve));
  const Operand weights = rows.per_route("weights"), d_weights = rows.per_route("d_weights");
  const Operand dx = rows.output("dx", 2 * width);
  const Operand weighted = c.apart ? rows.output("weighted", width) : dy.operand;
  const Operand bias =
      c.bias ? trial.matrix("down_bias", trial.setting().dtype, 1, rows.experts() * c.in, uniform())
             : Operand{};
  const Operand d_tokens = c.bias ? trial.per_token("d_tokens", c.in, uniform()) : Operand{};

  const reference::CurveResults f = reference::expert_curve(c.curve, x.values());
  const Matrix w = weights.values(), biases = bias.values(), tokens = d_tokens.values();
  Expected gradients = rows.blank(dx), products = rows.blank(weighted);
  Expected sums = reference::exactly(d_weights.values());
  for (const auto& [row, expert, token, slot] : rows.used()) {
    const Bounded weight{w(token, slot)};
    Bounded& sum = sums(token, slot) = {};
    for (int64_t i = 0; i < width; ++i) {
      const Bounded gradient{dy.values(row, i)};
      for (const int64_t column : {i, width + i})
        gradients(row, column) = weight * gradient * f.slopes(row, column);
      products(row, i) = weight * f.values(row, i);
      add_term(sum, gradient * f.values(row, i), width + c.in);
    }
    for (int64_t i = 0; i < c.in && c.bias; ++i)
      add_term(sum, {tokens(token, i) * biases(0, expert * c.in + i)}, width + c.in);
  }
  trial.expect("dx", dx, std::move(gradients));
  trial.expect("weighted", weighted, std::move(products));
  trial.expect("d_weights", d_weights, std::move(sums));
  return [=, &rows] {
    return ops::ExpertActivationBackward{rows, c.curve,  x,         dy.operand, weights,
                                         dx,   weighted, d_weights, bias,       d_tokens};
  };
}

MakeOp combine_stage(Trial& trial, const TrialRows& rows, const ExpertCase& c, const StageInput& x) {
  const Operand weights = c.backward ? Operand{} : rows.per_route("weights");
  const Operand y = trial.per_token("y", c.out, c.accumulate ? uniform() : poison());
  const Matrix w = weights.values(), earlier = y.values();
  const int64_t terms = c.rows.chosen + 1;
  Expected sums(earlier.rows, c.out);
  for (size_t i = 0; i < sums.cells.size() && c.accumulate; ++i)
    add_term(sums.cells[i], {earlier.cells[i]}, terms);
  for (const TrialRows::Row& row : rows.used()) {
    const double weight = w.empty() ? 1 : w(row.token, row.slot);
    for (int64_t i = 0; i < c.out; ++i)
      add_term(sums(row.token, i), {weight * x.values(row.index, i)}, terms);
  }
  trial.expect("y", y, std::move(sums));
  return [=, &rows] {
    return ops::CombineRoutes{rows, rows.row_of_route(), x.operand, weights, y, c.accumulate};
  };
}

void run_stage(Trial& trial, const MakeOp& op) {
  trial.run([&] { return std::vector<Op>{op()}; });
}

void run_stages(Trial& trial, const MakeOp& first, const MakeOp& second) {
  trial.run_pair([&] { return std::vector<Op>{first(), second()}; });
}

}  // namespace

void check_grouped_linear(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const ProductStage product(trial, rows, c, false);
  trial.expect("y", product.y, product.expected);
  run_stage(trial, product.op);
}

void check_grouped_linear_backward_weights(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const bool gathers_dy = c.gathers && c.backward, gathers_x = c.gathers && !c.backward;
  const Operand dy =
      gathers_dy ? trial.per_token("dy", c.out, uniform()) : rows.input("dy", c.out, uniform());
  const Operand x = gathers_x ? trial.per_token("x", c.in, uniform()) : rows.input("x", c.in, uniform());
  const Operand weights = c.bias && gathers_dy ? rows.per_route("weights") : Operand{};
  const Fill initial = c.accumulate ? uniform() : poison();
  const int64_t outputs = rows.experts() * c.out, terms = trial.setting().tokens;
  const Operand dweight = trial.contiguous_matrix("dweight", DType::f32, outputs, c.in, initial);
  const Operand dbias = c.bias ? trial.matrix("dbias", DType::f32, 1, outputs, initial) : Operand{};

  const auto start_of = [&](const Matrix& earlier) {
    Expected sums(earlier.rows, earlier.columns);
    for (size_t i = 0; i < sums.cells.size() && c.accumulate; ++i)
      add_term(sums.cells[i], {earlier.cells[i]}, terms);
    return sums;
  };
  Expected products = start_of(dweight.values()), sums = start_of(dbias.values());
  const Matrix gradients = dy.values(), input = x.values(), w = weights.values();
  const double error = sum_error(terms);
  for (const auto& [row, expert, token, slot] : rows.used()) {
    for (int64_t o = 0; o < c.out; ++o) {
      const double gradient = gradients(gathers_dy ? token : row, o);
      for (int64_t i = 0; i < c.in; ++i) {
        const double term = gradient * input(gathers_x ? token : row, i);
        products(expert * c.out + o, i) += {term, error * std::abs(term)};
      }
      if (c.bias) add_term(sums(0, expert * c.out + o), {gradient * (w.empty() ? 1 : w(token, slot))}, terms);
    }
  }
  trial.expect("dweight", dweight, std::move(products));
  if (c.bias) trial.expect("dbias", dbias, std::move(sums));
  run_stage(trial, [&] {
    return ops::GroupedLinearBackwardWeights{rows,    dy,    x,       gathers_dy,  gathers_x,
                                             dweight, dbias, weights, c.accumulate};
  });
}

void check_expert_activation(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  run_stage(trial, activation_stage(trial, rows, c, {rows.input("x", c.out, curve_inputs(c.curve))}));
}

void check_expert_activation_backward(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const Operand dy = c.apart ? rows.input("dy", c.out, uniform()) : rows.output("dy", c.out, uniform());
  run_stage(trial, activation_backward_stage(trial, rows, c, {dy}));
}

void check_combine_routes(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  run_stage(trial, combine_stage(trial, rows, c, {rows.input("x", c.out, uniform())}));
}

void check_activated_pair(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const ProductStage product(trial, rows, c, true);
  trial.expect("raised", product.y, product.expected);
  run_stages(trial, product.op, activation_stage(trial, rows, c, product.result()));
}

void check_activated_pair_backward(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const ProductStage product(trial, rows, c, true);
  if (c.apart) rows.leave_open(product.y);
  run_stages(trial, product.op, activation_backward_stage(trial, rows, c, product.result()));
}

void check_combined_pair(Trial& trial, const ExpertCase& c) {
  const TrialRows rows(trial, c.rows);
  const ProductStage product(trial, rows, c, true);
  rows.leave_open(product.y);
  run_stages(trial, product.op, combine_stage(trial, rows, c, product.result()));
}

}  // namespace strata::conformance
