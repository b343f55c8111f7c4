#include "core/conformance/reference.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "core/stochastic_rounding.h"

namespace strata::conformance::reference {
namespace {

double optional_cell(const Matrix& x, int64_t row, int64_t column) {
  return x.empty() ? 0 : x(row, column);
}

// One run of a norm's input with its mean removed and its scale divided out.
struct Normalised {
  std::vector<double> values;
  std::vector<double> magnitudes;  // of what was subtracted to give each value
  double inverse_deviation = 0;
};

Normalised normalise(ops::NormKind kind, double epsilon, const double* x, int64_t width) {
  double mean = 0;
  double mean_magnitude = 0;
  for (int64_t i = 0; i < width && kind == ops::NormKind::layer; ++i) {
    mean += x[i] / width;
    mean_magnitude += std::abs(x[i]) / width;
  }
  double variance = 0;
  for (int64_t i = 0; i < width; ++i) variance += (x[i] - mean) * (x[i] - mean) / width;

  Normalised result{.inverse_deviation = 1 / std::sqrt(variance + epsilon)};
  for (int64_t i = 0; i < width; ++i) {
    result.values.push_back((x[i] - mean) * result.inverse_deviation);
    result.magnitudes.push_back((std::abs(x[i]) + mean_magnitude) * result.inverse_deviation);
  }
  return result;
}

// SiLU and GELU are x times a gate in [0, 1], which fp32 finds to within a few roundings of 1.
struct Activated {
  Bounded value, slope;
};

Activated activate(ops::ActivationKind kind, double x) {
  double gate = 1 / (1 + std::exp(-x));
  double gate_slope = gate * (1 - gate);
  const double gate_error = 32 * kFp32Rounding;
  if (kind == ops::ActivationKind::identity) return {{x, kFp32Rounding * std::abs(x)}, {1, kFp32Rounding}};
  if (kind == ops::ActivationKind::sigmoid) return {{gate, gate_error}, {gate_slope, gate_error}};
  if (kind == ops::ActivationKind::gelu_tanh) {
    const double factor = std::sqrt(2 / std::numbers::pi);
    const double tanh = std::tanh(factor * (x + 0.044715 * x * x * x));
    gate = (1 + tanh) / 2;
    gate_slope = (1 - tanh * tanh) / 2 * factor * (1 + 3 * 0.044715 * x * x);
  }
  return {{x * gate, gate_error * std::abs(x)}, {gate + x * gate_slope, gate_error * (1 + std::abs(x))}};
}

Bounded times(const Bounded& x, double factor) {
  return {x.value * factor, x.error * std::abs(factor)};
}

// Stochastic rounding in numbers, where the kernels work on bits.
double stored(double value, DType dtype, uint32_t noise) {
  if (dtype == DType::f32 || value == 0 || !std::isfinite(value)) return value;
  const double spacing = std::ldexp(1.0, std::max(std::ilogb(value), -126) - 7);
  const double magnitude = std::floor(std::abs(value) / spacing + noise / 65536.0) * spacing;
  return std::copysign(std::min(magnitude, 0x1.fep127), value);
}

}  // namespace

Matrix transposed(const Matrix& x) {
  Matrix result(x.columns, x.rows);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t j = 0; j < x.columns; ++j) result(j, i) = x(i, j);
  }
  return result;
}

Expected linear(const Matrix& x, const Matrix& weight, const Matrix& bias, const Matrix& residual) {
  Expected y(x.rows, weight.rows);
  const double error = sum_error(x.columns);
  for (int64_t t = 0; t < y.rows; ++t) {
    for (int64_t o = 0; o < y.columns; ++o) {
      double total = optional_cell(bias, 0, o) + optional_cell(residual, t, o);
      double magnitude = std::abs(optional_cell(bias, 0, o)) + std::abs(optional_cell(residual, t, o));
      for (int64_t i = 0; i < x.columns; ++i) {
        total += x(t, i) * weight(o, i);
        magnitude += std::abs(x(t, i) * weight(o, i));
      }
      y(t, o) = {total, error * magnitude};
    }
  }
  return y;
}

Expected column_sums(const Matrix& x) {
  Expected sums(1, x.columns);
  const double error = sum_error(x.rows);
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t i = 0; i < x.columns; ++i) sums(0, i) += {x(t, i), error * std::abs(x(t, i))};
  }
  return sums;
}

Expected norm(ops::NormKind kind, double epsilon, const Matrix& x, const Matrix& weight, const Matrix& bias) {
  const int64_t width = weight.columns;
  const double error = sum_error(width);
  Expected y(x.rows, x.columns);
  for (int64_t first = 0; first < x.rows * x.columns; first += width) {
    const Normalised run = normalise(kind, epsilon, &x.cells[first], width);
    for (int64_t i = 0; i < width; ++i) {
      const double shift = optional_cell(bias, 0, i);
      y.cells[first + i] = {run.values[i] * weight(0, i) + shift,
                            error * (run.magnitudes[i] * std::abs(weight(0, i)) + std::abs(shift))};
    }
  }
  return y;
}

NormGradients norm_backward(ops::NormKind kind, double epsilon, const Matrix& x, const Matrix& weight,
                            const Matrix& dy, const Matrix& dresidual) {
  const int64_t width = weight.columns;
  const double row_error = sum_error(width);
  const double column_error = sum_error(x.rows * x.columns / width);
  NormGradients result{{x.rows, x.columns}, {1, width}, {1, width}};
  for (int64_t first = 0; first < x.rows * x.columns; first += width) {
    const Normalised run = normalise(kind, epsilon, &x.cells[first], width);

    // dx is dy * weight, less its projection on the normalised run and, in a layer norm, its mean.
    Bounded mean;
    Bounded projection;
    for (int64_t i = 0; i < width; ++i) {
      const double share = dy.cells[first + i] * weight(0, i) / width;
      if (kind == ops::NormKind::layer) mean += {share, row_error * std::abs(share)};
      projection += {share * run.values[i], row_error * std::abs(share) * run.magnitudes[i]};
    }
    for (int64_t i = 0; i < width; ++i) {
      const double gradient = dy.cells[first + i];
      const double scaled = gradient * weight(0, i);
      const double residual = dresidual.empty() ? 0 : dresidual.cells[first + i];
      Bounded dx{scaled - mean.value - run.values[i] * projection.value,
                 row_error * (std::abs(scaled) + run.magnitudes[i] * std::abs(projection.value)) +
                     mean.error + std::abs(run.values[i]) * projection.error};
      dx = times(dx, run.inverse_deviation);
      dx += {residual, row_error * std::abs(residual)};
      result.dx.cells[first + i] = dx;
      result.dweight(0, i) +=
          times({run.values[i], (row_error + column_error) * run.magnitudes[i]}, gradient);
      result.dbias(0, i) += times({1, column_error}, gradient);
    }
  }
  return result;
}

Expected rope(const Matrix& x, const Matrix& positions, const Matrix& table, bool backward, int64_t head_size,
              bool adjacent) {
  const int64_t half = table.columns / 2;
  const auto add = [](double a, double b) {
    return Bounded{a + b, 3 * kFp32Rounding * (std::abs(a) + std::abs(b))};
  };
  Expected y = exactly(x);
  for (int64_t t = 0; t < x.rows; ++t) {
    const auto position = static_cast<int64_t>(positions(0, t));
    for (int64_t head = 0; head < x.columns; head += head_size) {
      for (int64_t i = 0; i < half; ++i) {
        const double cos = table(position, i);
        const double sin = backward ? -table(position, half + i) : table(position, half + i);
        const int64_t first = head + (adjacent ? 2 * i : i), second = first + (adjacent ? 1 : half);
        const double a = x(t, first);
        const double b = x(t, second);
        y(t, first) = add(a * cos, -b * sin);
        y(t, second) = add(b * cos, a * sin);
      }
    }
  }
  return y;
}

Expected activation(ops::ActivationKind kind, const Matrix& x, int64_t width) {
  Expected y(x.rows, width);
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t i = 0; i < width; ++i) {
      y(t, i) = times(activate(kind, x(t, i)).value, x.columns == width ? 1 : x(t, width + i));
    }
  }
  return y;
}

Expected activation_backward(ops::ActivationKind kind, const Matrix& x, const Matrix& dy) {
  const int64_t width = dy.columns;
  const bool gated = x.columns != width;
  Expected dx(x.rows, x.columns);
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t i = 0; i < width; ++i) {
      const Activated activated = activate(kind, x(t, i));
      dx(t, i) = times(activated.slope, dy(t, i) * (gated ? x(t, width + i) : 1));
      if (gated) dx(t, width + i) = times(activated.value, dy(t, i));
    }
  }
  return dx;
}

Expected embedding(const Matrix& ids, const Matrix& table, Range held, const Matrix& initial) {
  Expected y(ids.columns, table.columns);
  for (int64_t t = 0; t < y.rows; ++t) {
    const auto id = static_cast<int64_t>(ids(0, t));
    for (int64_t i = 0; i < y.columns; ++i) {
      y(t, i).value = (held.holds(id) ? table(id - held.first, i) : 0) + optional_cell(initial, t, i);
    }
  }
  return y;
}

Expected embedding_backward(const Matrix& ids, const Matrix& dy, int64_t rows, Range held,
                            int32_t skipped_id) {
  Expected dtable(rows, dy.columns);
  const double error = sum_error(dy.rows);
  for (int64_t t = 0; t < dy.rows; ++t) {
    const auto id = static_cast<int64_t>(ids(0, t));
    if (id == skipped_id || !held.holds(id)) continue;
    for (int64_t i = 0; i < dy.columns; ++i) {
      dtable(id - held.first, i) += times({1, error}, dy(t, i));
    }
  }
  return dtable;
}

CrossEntropyResults cross_entropy(const Matrix& logits, const Matrix& targets, int64_t classes,
                                  const Matrix& weights, double cap, double z_loss) {
  CrossEntropyResults result{{1, logits.rows}, {logits.rows, logits.columns}};
  for (int64_t t = 0; t < logits.rows; ++t) {
    const auto target = static_cast<int64_t>(targets(0, t));
    if (target == kNoTarget) continue;
    const double* row = &logits(t, 0);
    const double largest = *std::max_element(row, row + classes);
    double total = 0;
    for (int64_t i = 0; i < classes; ++i) total += std::exp(row[i] - largest);
    const double log_total = largest + std::log(total);

    // The absolute error of a log-probability, which is the relative error of the probability.
    const auto error_at = [&](int64_t i) {
      return sum_error(classes) + 4 * kFp32Rounding * (std::abs(row[i]) + std::abs(log_total));
    };
    result.losses(0, t) = {log_total - row[target], error_at(target)};
    for (int64_t i = 0; i < classes; ++i) {
      const double probability = std::exp(row[i] - log_total);
      Bounded gradient{probability, probability * error_at(i)};
      if (z_loss > 0) {
        const double term = 2 * z_loss * log_total * probability;
        gradient += {term, (std::abs(term) + 2 * z_loss * probability) * error_at(i)};
      }
      if (i == target) gradient += {-1, 4 * kFp32Rounding};
      if (cap > 0) {
        const double size = std::abs(gradient.value);
        gradient = times(gradient, 1 - std::pow(row[i] / cap, 2));
        gradient.error += 8 * kFp32Rounding * size;
      }
      result.dlogits(t, i) = times(gradient, weights(0, t));
      result.dlogits(t, i).error += 4 * std::numeric_limits<float>::min();  // underflow
    }
  }
  return result;
}

Expected soft_cap(const Matrix& x, double cap) {
  Expected y(x.rows, x.columns);
  for (size_t i = 0; i < x.cells.size(); ++i)
    y.cells[i] = {cap * std::tanh(x.cells[i] / cap), 16 * kFp32Rounding * cap};
  return y;
}

Expected sum(const Matrix& x, bool squares) {
  Expected total(1, 1);
  const double error = sum_error(x.columns);
  for (const double value : x.cells) total(0, 0) += times({1, error}, squares ? value * value : value);
  return total;
}

AdamWResults adamw(const ops::AdamW& op, const Matrix& gradient, const Matrix& master, const Matrix& m,
                   const Matrix& v) {
  const ops::AdamWCoefficients& c = op.coefficients;
  const int64_t count = gradient.columns;
  AdamWResults result{{1, count}, {1, count}, {1, count}};
  for (int64_t i = 0; i < count; ++i) {
    const float g = static_cast<float>(gradient(0, i)) * c.gradient_scale;
    auto first = static_cast<float>(m(0, i));
    auto second = static_cast<float>(v(0, i));
    auto weight = static_cast<float>(master(0, i));
    first = first + (g - first) * c.one_minus_beta1;
    second = second * c.beta2 + (g * g) * c.one_minus_beta2;
    if (i < op.decayed_elements) weight = weight * c.decay;
    weight = weight - c.step_size * (first / (std::sqrt(second) * c.inverse_sqrt_correction2 + c.epsilon));
    const RoundingSeeds seeds = rounding_seeds(op.rounding_key, op.first_element + i);
    const auto index = static_cast<uint32_t>(op.first_element + i);
    result.master(0, i).value = stored(weight, op.master.dtype, rounding_bits(seeds.master, index) >> 16);
    result.m(0, i).value = stored(first, op.m.dtype, rounding_bits(seeds.moments, index) & 0xffff);
    result.v(0, i).value = stored(second, op.v.dtype, rounding_bits(seeds.moments, index) >> 16);
  }
  return result;
}

Expected add(const Matrix& x, const Matrix& y) {
  Expected result = exactly(x);
  for (size_t i = 0; i < y.cells.size(); ++i) result.cells[i].value += y.cells[i];
  return result;
}

Expected exactly(const Matrix& x) {
  Expected result(x.rows, x.columns);
  for (size_t i = 0; i < x.cells.size(); ++i) result.cells[i].value = x.cells[i];
  return result;
}

}  // namespace strata::conformance::reference
