// The norm of each head and RoPE, as a pair of ops in each direction.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/reference.h"

namespace strata::conformance {
namespace {

constexpr float kHeadEpsilon = 1e-5F;
constexpr int64_t kTablePositions = 50;

Operand some_positions(Trial& trial) {
  return trial.token_vector("positions", DType::i32, [](int64_t, double random) {
    return std::floor((random + 1) / 2 * kTablePositions);
  });
}

// Small multiples of a power of two. RoPE of such values, by such a table, is exact even in bf16.
double quarters(int64_t /*index*/, double random) {
  return std::round(4 * random) / 4;
}

Matrix values_of(const Expected& expected) {
  Matrix values(expected.rows, expected.columns);
  std::ranges::transform(expected.cells, values.cells.begin(), &Bounded::value);
  return values;
}

}  // namespace

void check_rotated_norm(Trial& trial, const NormCase& c) {
  const DType dtype = trial.setting().dtype;
  const Operand x = trial.per_token("x", c.heads * c.width, uniform());
  const Operand weight = trial.matrix("weight", dtype, 1, c.width, uniform());
  const Operand bias = c.bias ? trial.matrix("bias", dtype, 1, c.width, uniform()) : Operand{};
  const Operand positions = some_positions(trial);
  const Operand table = trial.matrix("table", DType::f32, kTablePositions, c.width, uniform());
  const Operand y = trial.per_token("y", x.columns, poison());

  // The norm's result is rounded before it is rotated, and no entry of the table exceeds 1.
  const Expected normed = reference::norm(c.kind, kHeadEpsilon, x.values(), weight.values(), bias.values());
  Expected expected = reference::rope(values_of(normed), positions.values(), table.values(), false, c.width);
  const double rounding = dtype == DType::bf16 ? kBf16Rounding : kFp32Rounding;
  const int64_t half = c.width / 2;
  for (int64_t i = 0; i < std::ssize(expected.cells); ++i) {
    for (const int64_t source : {i, i % c.width < half ? i + half : i - half})
      expected.cells[i].error += normed.cells[source].error + rounding * std::abs(normed.cells[source].value);
  }
  trial.expect("y", y, std::move(expected));
  trial.run_pair([&] {
    return std::vector<Op>{ops::Norm{c.kind, kHeadEpsilon, x, weight, bias, y},
                           ops::Rope{y, positions, table}};
  });
}

void check_rotated_norm_backward(Trial& trial, const NormCase& c) {
  const Operand x = trial.per_token("x", c.heads * c.width, uniform());
  const Operand weight = trial.matrix("weight", trial.setting().dtype, 1, c.width, uniform());
  const Operand dy = trial.per_token("dy", x.columns, quarters);
  const Operand positions = some_positions(trial);
  const Operand table = trial.matrix("table", DType::f32, kTablePositions, c.width, quarters);
  const Operand dweight = trial.matrix("dweight", DType::f32, 1, c.width, poison());
  const Operand dbias = c.bias ? trial.matrix("dbias", DType::f32, 1, c.width, poison()) : Operand{};

  const Matrix rotated =
      values_of(reference::rope(dy.values(), positions.values(), table.values(), true, c.width));
  reference::NormGradients expected =
      reference::norm_backward(c.kind, kHeadEpsilon, x.values(), weight.values(), rotated, {});
  trial.expect("dx", dy, std::move(expected.dx));
  trial.expect("dweight", dweight, std::move(expected.dweight));
  if (c.bias) trial.expect("dbias", dbias, std::move(expected.dbias));
  trial.run_pair([&] {
    return std::vector<Op>{ops::Rope{dy, positions, table, true},
                           ops::NormBackward{c.kind, kHeadEpsilon, x, weight, dy, {}, dy, dweight, dbias}};
  });
}

}  // namespace strata::conformance
