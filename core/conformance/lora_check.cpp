// LoRA's products. Back ends round between their steps or not, so the factors are such that it changes
// nothing.

#include <cmath>
#include <string>
#include <vector>

#include "core/conformance/checks.h"
#include "core/conformance/reference.h"

namespace strata::conformance {
namespace {

constexpr float kLoraScale = 1.5F;

// -unit, 0 or unit. Sums of their products are exact in bf16 up to 256 units, which is many deviations.
Fill signs_of(double unit) {
  return [unit](int64_t, double random) { return std::round(1.49 * random) * unit; };
}

Matrix rounded(Matrix values, DType dtype) {
  for (double& value : values.cells) {
    if (dtype == DType::bf16) value = bf16_to_float(float_to_bf16(static_cast<float>(value)));
  }
  return values;
}

// One of LoRA's two sides: the stacked A, or each B.
class LoraSide {
 public:
  // Matrices of `rank` narrow columns each, with `gap` columns before each in the wide matrix.
  LoraSide(Trial& trial, const std::vector<int64_t>& widths, int64_t rank, int64_t gap, bool is_a,
           double unit)
      : is_a_(is_a) {
    for (const int64_t width : widths) {
      const std::string name = (is_a ? "a" : "b") + std::to_string(placed_.size());
      placed_.push_back({trial.matrix(name, trial.setting().dtype, is_a ? rank : width, is_a ? width : rank,
                                      signs_of(unit)),
                         {wide_columns_ + gap, width},
                         {std::ssize(placed_) * rank, rank}});
      wide_columns_ += gap + width;
    }
  }

  int64_t wide_columns() const { return wide_columns_; }

  // The one matrix that they stand for, as [wide, narrow].
  Matrix whole() const {
    Matrix all(wide_columns_, placed_.back().narrow.end());
    for (const auto& [operand, wide, narrow] : placed_) {
      const Matrix values = is_a_ ? reference::transposed(operand.values()) : operand.values();
      for (int64_t row = 0; row < wide.count; ++row)
        std::copy_n(&values(row, 0), narrow.count, &all(wide.first + row, narrow.first));
    }
    return all;
  }

  // `values` of the wide matrix, with zeros in the matrices' columns.
  Matrix gaps_of(Matrix values) const {
    for (const Placed& placed : placed_) {
      for (int64_t row = 0; row < values.rows; ++row)
        std::fill_n(&values(row, placed.wide.first), placed.wide.count, 0);
    }
    return values;
  }

  ops::LoraMatrices bound(bool backward) const {
    ops::LoraMatrices matrices = {.backward = backward};
    for (const auto& [operand, wide, narrow] : placed_)
      matrices.places[matrices.count++] = {operand, wide, narrow};
    return matrices;
  }

 private:
  struct Placed {
    Operand operand;
    Range wide, narrow;
  };

  bool is_a_;
  std::vector<Placed> placed_;
  int64_t wide_columns_ = 0;
};

// scale * (x weight^T + addend)
Matrix exact_product(const Matrix& x, const Matrix& weight, const Matrix& addend = {}, double scale = 1) {
  const Expected product = reference::linear(x, weight, {}, addend);
  Matrix values(product.rows, product.columns);
  for (size_t i = 0; i < values.cells.size(); ++i) values.cells[i] = scale * product.cells[i].value;
  return values;
}

void check_both_products(Trial& trial, const LoraCase& c, bool backward) {
  const int64_t ranks = std::ssize(c.outs) * c.rank;
  const LoraSide a(trial, {c.in}, ranks, c.gap, true, 1), b(trial, c.outs, c.rank, c.gap, false, 1);
  const LoraSide &down = backward ? b : a, &up = backward ? a : b;
  const Operand x = trial.per_token("x", down.wide_columns(), signs_of(0x1p-3));
  const Operand narrow = trial.per_token("narrow", ranks, poison());
  const Operand y = trial.per_token("y", up.wide_columns(), signs_of(0x1.02p0));
  const Operand original = backward ? trial.per_token("original", ranks, uniform()) : Operand{};
  const Operand copy = backward ? trial.per_token("copy", ranks, poison()) : Operand{};

  const Matrix shrunk = rounded(
      exact_product(x.values(), reference::transposed(down.whole()), {}, kLoraScale), trial.setting().dtype);
  trial.expect("narrow", narrow, reference::exactly(shrunk));
  trial.expect("y", y, reference::exactly(exact_product(shrunk, up.whole(), up.gaps_of(y.values()))));
  if (backward) trial.expect("copy", copy, reference::exactly(original.values()));
  const auto make_ops = [&] {
    return std::vector<Op>{ops::LoraShrink{x, down.bound(backward), kLoraScale, narrow, {original, copy}},
                           ops::LoraExpand{narrow, up.bound(backward), y}};
  };
  c.apart ? trial.run(make_ops) : trial.run_pair(make_ops);
}

}  // namespace

void check_lora(Trial& trial, const LoraCase& c) {
  check_both_products(trial, c, false);
}

void check_lora_backward(Trial& trial, const LoraCase& c) {
  check_both_products(trial, c, true);
}

void check_adapted_pair(Trial& trial, const AdaptedPairCase& c) {
  const ActivationCase& a = c.activation;
  const std::vector<int64_t> widths(a.gated ? 2 : 1, a.width);
  const LoraSide b(trial, widths, c.rank, 0, false, 0x1p-2);
  const Operand x = trial.per_token("x", c.depth, signs_of(1));
  const Operand weight =
      trial.matrix("weight", trial.setting().dtype, b.wide_columns(), c.depth, signs_of(0x1p-2));
  const Operand narrow = trial.per_token("narrow", std::ssize(widths) * c.rank, signs_of(1));
  const Operand raised = trial.per_token("raised", b.wide_columns(), poison());
  const Operand y = trial.per_token("y", a.width, poison());

  const Matrix sum = exact_product(narrow.values(), b.whole(), exact_product(x.values(), weight.values()));
  trial.expect("raised", raised, reference::exactly(sum));
  trial.expect("y", y, reference::activation(a.kind, sum, a.width));
  trial.run_adapted_pair([&] {
    return std::vector<Op>{ops::Linear{x, weight, {}, {}, raised},
                           ops::LoraExpand{narrow, b.bound(false), raised},
                           ops::Activation{a.kind, raised, y}};
  });
}

void check_adapted_pair_backward(Trial& trial, const AdaptedPairCase& c) {
  const ActivationCase& a = c.activation;
  const LoraSide stacked(trial, {a.width}, c.rank, 0, true, 0x1p-2);
  const Operand dy = trial.per_token("dy", c.depth, signs_of(1));
  const Operand weight = trial.matrix("weight", trial.setting().dtype, c.depth, a.width, signs_of(0x1p-2));
  const Operand narrow = trial.per_token("narrow", c.rank, signs_of(1));
  const Operand x = trial.per_token("x", a.gated ? 2 * a.width : a.width, uniform(a.radius));
  const Operand between = trial.per_token("between", a.width, poison());
  const Operand dx = trial.per_token("dx", x.columns, poison());

  const Matrix sum = exact_product(narrow.values(), stacked.whole(),
                                   exact_product(dy.values(), reference::transposed(weight.values())));
  trial.expect("between", between, {});
  trial.expect("dx", dx, reference::activation_backward(a.kind, x.values(), sum));
  trial.run_adapted_pair([&] {
    return std::vector<Op>{ops::LinearBackwardInput{dy, weight, between},
                           ops::LoraExpand{narrow, stacked.bound(true), between},
                           ops::ActivationBackward{a.kind, x, between, dx}};
  });
}

}  // namespace strata::conformance
