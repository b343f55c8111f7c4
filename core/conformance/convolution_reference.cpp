// The causal convolution, one element at a time. Nothing is rounded to bf16 but the results.

#include "core/conformance/recurrent_reference.h"

namespace strata::conformance::reference {
namespace {

struct Curve {
  Bounded value, slope;
};

Curve silu_at(Bounded z) {
  const double sigmoid = 1 / (1 + std::exp(-z.value)), size = std::abs(z.value);
  // An exponential's relative error grows with its argument. The last term allows for underflow.
  const double error = sigmoid * (z.error + (8 + 2 * size) * kFp32Rounding) + 1e-36;
  return {{z.value * sigmoid, (1 + size) * error},
          {sigmoid * (1 + z.value * (1 - sigmoid)), (2 + size) * error}};
}

void convolve(const ConvolutionInputs& in, int64_t start, int64_t t, int64_t c, ConvolutionResults& results) {
  const int64_t taps = in.weight.columns, first = t - (taps - 1);
  const auto x = [&](int64_t row) {
    if (row >= start) return in.x(row, c);
    return start == 0 && !in.history.empty() ? in.history(taps - 1 + row, c) : 0.0;
  };
  const double summing = sum_error(taps), over_tokens = sum_error(in.x.rows);
  const double bias = in.bias.empty() ? 0 : in.bias(0, c);
  Bounded z{bias, summing * std::abs(bias)};
  for (int64_t j = 0; j < taps; ++j) {
    const double term = in.weight(c, j) * x(first + j);
    z += {term, summing * std::abs(term)};
  }
  const Curve curve = in.silu ? silu_at(z) : Curve{z, {1}};
  results.y(t, c) = curve.value;
  if (in.dy.empty()) return;

  const Bounded dz{in.dy(t, c) * curve.slope.value, std::abs(in.dy(t, c)) * curve.slope.error};
  const auto dz_times = [&](double factor, double error) {
    return Bounded{factor * dz.value, std::abs(factor) * (dz.error + error * std::abs(dz.value))};
  };
  results.dbias(0, c) += dz_times(1, over_tokens);
  for (int64_t j = 0; j < taps; ++j) {
    results.dweight(c, j) += dz_times(x(first + j), over_tokens);
    if (first + j >= start) results.dx(first + j, c) += dz_times(in.weight(c, j), summing);
  }
}

}  // namespace

ConvolutionResults convolution(const std::vector<int32_t>& lengths, const ConvolutionInputs& in) {
  const int64_t tokens = in.x.rows, channels = in.x.columns;
  ConvolutionResults results{
      {tokens, channels}, {tokens, channels}, {channels, in.weight.columns}, {1, channels}};
  int64_t start = 0;
  for (const int32_t length : lengths) {
    for (int64_t t = start; t < start + length; ++t) {
      for (int64_t c = 0; c < channels; ++c) convolve(in, start, t, c, results);
    }
    start += length;
  }
  return results;
}

}  // namespace strata::conformance::reference
