// The checks of core/fp8_ops.h, and their table.

#include <algorithm>
#include <limits>

#include "core/conformance/checks.h"
#include "core/conformance/conformance.h"
#include "core/conformance/reference.h"
#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace fp8 {
namespace {

using Ops = std::vector<Op>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Magnitudes over 40 binades, so some are subnormal or vanish in either kind, and a few that are not finite.
Fill wide_range(double radius) {
  return [radius](int64_t index, double random) {
    if (index % 101 == 7) return index % 2 == 0 ? kNan : std::copysign(kInfinity, random);
    return std::ldexp(radius * random, -static_cast<int>(index % 41));
  };
}

Expected maxima_of(const Matrix& x) {
  Expected maxima(1, x.rows);
  for (int64_t i = 0; i < std::ssize(x.cells); ++i) {
    double& most = maxima.cells[i / x.columns].value;
    if (std::isfinite(x.cells[i])) most = std::max(most, std::abs(x.cells[i]));
  }
  return maxima;
}

Operand scalar(Trial& trial, const std::string& name, double value) {
  return trial.contiguous_matrix(name, DType::f32, 1, 1, uniform(0, value));
}

void check_maxima(Trial& trial, int64_t columns) {
  const Operand x = trial.per_token("x", columns, wide_range(3));
  const Operand maxima = trial.token_vector("maxima", DType::f32, poison());
  trial.expect("maxima", maxima, maxima_of(x.values()));
  trial.run([&] { return Ops{ops::RowMaxima{x, maxima}}; });
}

struct Cast {
  int64_t columns = 0;
  DType to = DType::e4m3;
  double radius = 3;
  int64_t padding = 0;     // rows, which hold far larger values
  double given_scale = 0;  // 0: it is found
  bool plain = true, transposed = true;
  int64_t offset = 0;  // of x in its rows
};

void check_cast(Trial& trial, const Cast& c) {
  const int64_t rows = trial.setting().tokens, real_rows = rows - c.padding, width = c.columns + c.offset;
  const Fill real = wide_range(c.radius), padding = wide_range(1000 * c.radius);
  const Operand x = trial
                        .per_token("x", width,
                                   [&](int64_t index, double random) {
                                     return (index < real_rows * width ? real : padding)(index, random);
                                   })
                        .slice(c.offset, c.columns);
  const Matrix values = x.values();
  const Expected all = maxima_of(values);

  double scale = c.given_scale;
  Operand maxima;
  const Operand inverse_scale = scalar(trial, "inverse_scale", scale > 0 ? 1 / scale : kNan);
  if (scale == 0) {
    maxima =
        trial.token_vector("maxima", DType::f32, [&](int64_t row, double) { return all.cells[row].value; });
    double most = 1e-12;
    for (int64_t row = 0; row < real_rows; ++row) most = std::max(most, all.cells[row].value);
    scale = std::exp2(std::floor(std::log2(largest_fp8(c.to) / most)));
    Expected expected(1, 1);
    expected(0, 0).value = 1 / scale;
    trial.expect("inverse_scale", inverse_scale, expected);
  }
  Expected plain(rows, c.columns), transposed(c.columns, rows);
  for (int64_t row = 0; row < real_rows; ++row) {
    for (int64_t column = 0; column < c.columns; ++column) {
      const double value = values(row, column);
      plain(row, column) = transposed(column, row) = {std::isfinite(value) ? value * scale : kNan};
    }
  }
  Operand y, y_transposed;
  if (c.plain) trial.expect("y", y = trial.per_token("y", c.to, c.columns, uniform(), Layout::dense), plain);
  if (c.transposed) {
    y_transposed = trial.contiguous_matrix("transposed", c.to, c.columns, rows, uniform());
    trial.expect("transposed", y_transposed, transposed);
  }
  trial.run([&] {
    return Ops{
        ops::Fp8Cast{x, c.to, ConstTensor(x).rows - c.padding, maxima, inverse_scale, y, y_transposed}};
  });
}

struct Product {
  int64_t depth = 0, columns = 0;
  DType a = DType::e4m3, y = DType::bf16;
  bool bias = false, addend = false, in_place = false;
  int64_t offset = 0;       // of y in its rows
  bool every_code = false;  // in a, with NaN in one row, while each row of b has one term
};

// Tensor cores keep as few as 13 bits in parts of an FP8 sum. These sums need fewer, so they are exact.
void check_product(Trial& trial, const Product& c) {
  if (!trial.device().info().has_fp8) return;
  const Fill small = [](int64_t, double random) { return 8 * std::round(2.4 * random); };
  const Fill codes = [&](int64_t index, double) {
    const double value = decode_fp8(static_cast<uint8_t>(index), c.a);
    return index == 0 ? kNan : std::isfinite(value) ? value : 0;
  };
  const Fill diagonal = [&](int64_t index, double) { return index / c.depth == index % c.depth ? 1.75 : 0; };
  const Operand a = trial.per_token("a", c.a, c.depth, c.every_code ? codes : small, Layout::dense);
  const Operand b =
      trial.contiguous_matrix("b", DType::e4m3, c.columns, c.depth, c.every_code ? diagonal : small);
  const Operand a_inverse_scale = scalar(trial, "a_inverse_scale", 0x1p-9),
                b_inverse_scale = scalar(trial, "b_inverse_scale", 4);
  const Operand bias = c.bias ? trial.matrix("bias", DType::bf16, 1, c.columns, uniform()) : Operand{};
  const auto result = [&](const char* name, const Fill& fill) {
    return trial.per_token(name, c.y, c.columns + c.offset, fill, trial.setting().layout)
        .slice(c.offset, c.columns);
  };
  const Operand addend = c.addend ? result("addend", uniform()) : Operand{};
  const Operand y = c.in_place ? addend : result("y", poison());

  Matrix scaled = a.values();
  for (double& value : scaled.cells) value *= 0x1p-7;
  trial.expect("y", y, reference::linear(scaled, b.values(), bias.values(), addend.values()));
  trial.run([&] { return Ops{ops::Fp8Product{a, a_inverse_scale, b, b_inverse_scale, bias, addend, y}}; });
}

void check_sum_columns(Trial& trial, bool accumulate) {
  const Operand x = trial.per_token("x", 48, uniform());
  const Operand sums = total(trial, "sums", reference::column_sums(x.values()), accumulate);
  trial.run([&] { return Ops{ops::SumColumns{x, sums, accumulate}}; });
}

enum class Kernel : uint8_t { norm, norm_backward, activation, activation_backward };

struct Producer {
  Kernel kernel = Kernel::norm;
  int64_t width = 0;
  bool gated = true;
};

// The pair must give the bits of the op alone, since recomputation runs that, and the maxima of those bits.
void check_producer(Trial& trial, const Producer& c) {
  const bool is_norm = c.kernel <= Kernel::norm_backward;
  const int64_t x_width = !is_norm && c.gated ? 2 * c.width : c.width;
  const Operand x = trial.per_token("x", x_width, [&](int64_t index, double random) {
    return index == x_width + 3 ? kInfinity : 3 * random;
  });
  const Operand dy = trial.per_token("dy", c.width, uniform());
  const Operand weight = trial.matrix("weight", DType::bf16, 1, c.width, uniform());
  const int64_t result_width = c.kernel == Kernel::activation ? c.width : x_width;
  const Operand alone = trial.per_token("alone", result_width, poison());
  const Operand paired = trial.per_token("paired", result_width, poison());
  const Operand maxima = trial.token_vector("maxima", DType::f32, poison());
  const Operand other = trial.token_vector("other", DType::f32, poison());
  const auto op = [&](Tensor result) -> Op {
    const auto kind = c.gated ? ops::ActivationKind::silu : ops::ActivationKind::gelu_tanh;
    if (c.kernel == Kernel::activation) return ops::Activation{kind, x, result};
    if (c.kernel == Kernel::activation_backward) return ops::ActivationBackward{kind, x, dy, result};
    if (c.kernel == Kernel::norm) return ops::Norm{.epsilon = 1e-5F, .x = x, .weight = weight, .y = result};
    return ops::NormBackward{
        .epsilon = 1e-5F, .x = x, .weight = weight, .dy = dy, .dresidual = x, .dx = result};
  };

  Matrix expected;
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  trial.expect_that(alone, [&](const Matrix& values) { expected = values; });
  trial.expect_that(paired, [&](const Matrix& values) {
    if (!std::ranges::equal(values.cells, expected.cells, same))
      throw Error("The op's result differs where it finds the maxima too.");
  });
  trial.expect_that(maxima, [&](const Matrix& values) {
    if (!std::ranges::equal(values.cells, maxima_of(expected).cells, {}, {}, &Bounded::value))
      throw Error("The maxima are not those of the op's result.");
  });
  trial.expect("other", other, {});
  trial.run_pair([&] {
    return Ops{op(alone), ops::RowMaxima{x, other}, op(paired), ops::RowMaxima{paired, maxima}};
  });
}

std::vector<Case> table(Depth depth) {
  using enum DType;
  std::vector<Case> cases;
  const auto add = [&](const std::string& label, Setting setting, auto check, auto details) {
    const std::string name = "fp8_" + label;
    setting.dtype = bf16;
    cases.push_back({.name = name,
                     .check =
                         [=](Device& device) {
                           Trial trial(device, setting, random_key(0, name));
                           check(trial, details);
                         },
                     .features = {Feature::fp8}});
  };
  const auto rows = [](int64_t count, Layout layout = Layout::dense, int64_t repeats = 1) {
    return Setting{.layout = layout, .tokens = count, .repeats = repeats};
  };
  if (depth == Depth::large) {
    const Setting many = rows(16, Layout::dense, 16800);
    add("maxima_past_2_31", many, check_maxima, 8192);
    add("cast_past_2_31", many, check_cast, Cast{.columns = 8192, .transposed = false});
    add("product_past_2_31", many, check_product, Product{.depth = 64, .columns = 8192});
    return cases;
  }

  add("maxima_aligned", rows(7, Layout::strided), check_maxima, 328);
  add("cast_values", rows(32, Layout::strided), check_cast, Cast{.columns = 80, .padding = 5});
  add("cast_gradients", rows(144), check_cast, Cast{.columns = 16, .to = e5m2, .radius = 1e-4});
  add("product_forward", rows(48), check_product,
      Product{.depth = 144, .columns = 80, .bias = true, .addend = true});
  add("product_backward_input", rows(16, Layout::strided), check_product,
      Product{.depth = 32, .columns = 48, .a = e5m2, .addend = true, .in_place = true});
  add("product_backward_weights", rows(32), check_product,
      Product{.depth = 48, .columns = 16, .a = e5m2, .y = f32, .addend = true, .in_place = true});
  add("product_every_e4m3", rows(32), check_product, Product{.depth = 16, .columns = 16, .every_code = true});
  add("product_every_e5m2", rows(32), check_product,
      Product{.depth = 16, .columns = 16, .a = e5m2, .y = f32, .every_code = true});
  add("sum_columns", rows(21), check_sum_columns, true);
  const auto add_producers = [&](const std::string& label, const Setting& setting, int64_t width,
                                 bool gated) {
    add("maxima_of_norm_" + label, setting, check_producer, Producer{Kernel::norm, width});
    add("maxima_of_norm_backward_" + label, setting, check_producer, Producer{Kernel::norm_backward, width});
    add("maxima_of_activation_" + label, setting, check_producer, Producer{Kernel::activation, width, gated});
    add("maxima_of_activation_backward_" + label, setting, check_producer,
        Producer{Kernel::activation_backward, width, gated});
  };
  add_producers("aligned", rows(5, Layout::strided), 576, true);
  if (depth == Depth::quick) return cases;

  add("maxima_odd", rows(5, Layout::misaligned), check_maxima, 37);
  add("cast_misaligned", rows(16), check_cast, Cast{.columns = 32, .offset = 1});
  add("cast_zeros", rows(16), check_cast, Cast{.columns = 16, .to = e5m2, .radius = 0});
  add("cast_huge", rows(16), check_cast, Cast{.columns = 16, .radius = 3e38});
  add("cast_only_padding", rows(16), check_cast, Cast{.columns = 16, .padding = 16});
  add("cast_only_scale", rows(16), check_cast, Cast{.columns = 16, .plain = false, .transposed = false});
  add("cast_saturating", rows(16), check_cast, Cast{.columns = 48, .given_scale = 0x1p14, .plain = false});
  add("product_misaligned", rows(16), check_product,
      Product{.depth = 32, .columns = 16, .bias = true, .addend = true, .offset = 1});
  add("product_misaligned_fp32", rows(32), check_product,
      Product{.depth = 16, .columns = 16, .a = e5m2, .y = f32, .offset = 1, .every_code = true});
  add_producers("narrow", rows(70), 16, false);
  add_producers("wide", rows(3), 8208, true);
  add_producers("odd", rows(3, Layout::misaligned), 21, true);
  return cases;
}

}  // namespace
}  // namespace fp8

std::vector<Case> fp8_cases(Depth depth) {
  return fp8::table(depth);
}

}  // namespace strata::conformance
