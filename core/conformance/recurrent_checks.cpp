#include "core/conformance/recurrent_checks.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/recurrent_reference.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

class TrialDocuments {
 public:
  TrialDocuments(Trial& trial, const std::vector<int32_t>& lengths) : max_length_(std::ranges::max(lengths)) {
    for (int64_t repeat = 0; repeat < trial.setting().repeats; ++repeat) {
      for (const int32_t length : lengths) starts_.push_back(starts_.back() + length);
    }
    offsets_ = trial.matrix("offsets", DType::i32, 1, std::ssize(starts_),
                            [&](int64_t index, double) { return starts_[index]; });
  }

  // Only inside Trial::run.
  operator ops::Documents() const { return {offsets_, starts_.data(), max_length_}; }

 private:
  std::vector<int32_t> starts_{0};
  int64_t max_length_;
  Operand offsets_;
};

// Declares the gradient of the first or the second parameter, if it is wanted.
Operand parameter_gradient(Trial& trial, const std::string& name, Expected sum, ParameterGradients wanted,
                           ParameterGradients alone) {
  const bool accumulate = wanted == ParameterGradients::accumulated;
  if (!accumulate && wanted != ParameterGradients::written && wanted != alone) return {};
  return total(trial, name, std::move(sum), accumulate);
}

struct ConvolutionOperands {
  ConvolutionOperands(Trial& trial, const ConvolutionCase& c)
      : documents(trial, c.lengths),
        x(trial.per_token("x", c.channels, uniform(c.radius))),
        weight(trial.matrix("weight", trial.setting().dtype, c.channels, c.taps, uniform())),
        bias(c.bias ? trial.matrix("bias", trial.setting().dtype, 1, c.channels, uniform()) : Operand{}) {}

  TrialDocuments documents;
  Operand x, weight, bias;
};

// Matrices of these names and widths, apart or side by side. A fill gets the index within its own matrix.
struct Part {
  std::string name;
  int64_t columns;
  Fill fill;
};
std::vector<Operand> declare_parts(Trial& trial, const std::vector<Part>& parts, bool fused) {
  std::vector<Operand> operands;
  std::string name;
  int64_t width = 0;
  for (const Part& part : parts) {
    if (!fused) operands.push_back(trial.per_token(part.name, part.columns, part.fill));
    name += part.name;
    width += part.columns;
  }
  if (!fused) return operands;
  const Operand all = trial.per_token(name, width, [&](int64_t index, double random) {
    int64_t column = index % width;
    const Part* part = parts.data();
    for (; column >= part->columns; ++part) column -= part->columns;
    return part->fill(index / width * part->columns + column, random);
  });
  int64_t first = 0;
  for (const Part& part : parts)
    operands.push_back(all.slice(std::exchange(first, first + part.columns), part.columns));
  return operands;
}

Fill key_fill(Keys keys, int64_t columns) {
  return [=](int64_t index, double random) {
    const int64_t token = index / columns;
    if (keys == Keys::repeated) return 2 * random_uniform(token / 24, index % columns) - 1;
    if (keys == Keys::tiny) return token % 5 == 3 ? 0 : 5e-4 * random;
    return 2 * random;
  };
}

struct DeltaOperands {
  DeltaOperands(Trial& trial, const GatedDeltaCase& c) : documents(trial, c.lengths) {
    const int64_t heads = c.shape.value_heads, key_columns = c.shape.key_heads * c.shape.key_size;
    const bool strong = c.decay == Decay::strong;
    const Fill keys = key_fill(c.keys, key_columns);
    const Fill a_fill = [&](int64_t index, double random) {
      if (!strong) return 2 * random;
      return index / heads % 11 == 7 ? 100 + 20 * random : 12 * random - 10;
    };
    const Fill b_fill = c.keys == Keys::repeated ? uniform(2, 4) : uniform(strong ? 20 : 3);
    qkv = declare_parts(
        trial,
        {{"q", key_columns, keys}, {"k", key_columns, keys}, {"v", heads * c.shape.value_size, uniform()}},
        c.fused);
    ab = declare_parts(trial, {{"a", heads, a_fill}, {"b", heads, b_fill}}, c.fused);
    a_log = trial.matrix("a_log", trial.setting().dtype, 1, heads, [&](int64_t head, double random) {
      if (c.decay != Decay::mixed) return (strong ? 0.5 : -7) + random / 2;
      return -3.5 + 1.5 * static_cast<double>(head % 3) + random / 2;
    });
    dt_bias = trial.matrix("dt_bias", trial.setting().dtype, 1, heads, uniform());
  }

  reference::GatedDeltaInputs values(const Operand& state, const Operand& dy) const {
    return {qkv[0].values(), qkv[1].values(),  qkv[2].values(), ab[0].values(), ab[1].values(),
            a_log.values(),  dt_bias.values(), state.values(),  dy.values()};
  }
  ops::DeltaInputs tensors() const { return {qkv[0], qkv[1], qkv[2], ab[0], ab[1], a_log, dt_bias}; }

  TrialDocuments documents;
  std::vector<Operand> qkv, ab;
  Operand a_log, dt_bias;
};

}  // namespace

void check_convolution(Trial& trial, const ConvolutionCase& c) {
  const ConvolutionOperands in(trial, c);
  const Operand history =
      c.history ? trial.matrix("history", trial.setting().dtype, c.taps - 1, c.channels, uniform(c.radius))
                : Operand{};
  const Operand y = per_token_output(
      trial, "y",
      reference::convolution(
          c.lengths, {in.x.values(), in.weight.values(), in.bias.values(), history.values(), {}, c.silu})
          .y);
  trial.run([&] {
    return std::vector<Op>{ops::Convolution{in.documents, in.x, in.weight, in.bias, c.silu, y, history}};
  });
}

void check_convolution_backward(Trial& trial, const ConvolutionCase& c) {
  const ConvolutionOperands in(trial, c);
  const Operand dy = trial.per_token("dy", c.channels, uniform());
  reference::ConvolutionResults expected = reference::convolution(
      c.lengths, {in.x.values(), in.weight.values(), in.bias.values(), {}, dy.values(), c.silu});
  const Operand dx = per_token_output(trial, "dx", std::move(expected.dx));
  const Operand dweight = parameter_gradient(trial, "dweight", std::move(expected.dweight), c.gradients,
                                             ParameterGradients::first_only);
  const Operand dbias = c.bias ? parameter_gradient(trial, "dbias", std::move(expected.dbias), c.gradients,
                                                    ParameterGradients::second_only)
                               : Operand{};
  trial.run([&] {
    return std::vector<Op>{ops::ConvolutionBackward{in.documents, in.x, in.weight, in.bias, c.silu, dy, dx,
                                                    dweight, dbias,
                                                    c.gradients == ParameterGradients::accumulated}};
  });
}

void check_gated_delta(Trial& trial, const GatedDeltaCase& c) {
  const DeltaOperands in(trial, c);
  const int64_t state_rows = c.shape.value_heads * c.shape.key_size;
  // As one row, which is contiguous in any layout.
  const Operand state =
      c.state ? trial.matrix("state", DType::f32, 1, state_rows * c.shape.value_size, uniform(0.3))
              : Operand{};
  reference::GatedDeltaInputs values = in.values(state, {});
  if (c.state) values.state.rows = state_rows, values.state.columns = c.shape.value_size;
  reference::GatedDeltaResults expected =
      reference::gated_delta(c.shape, trial.setting().dtype, c.lengths, values);
  const Operand y = per_token_output(trial, "y", std::move(expected.y));
  if (c.state) {
    expected.state.rows = 1, expected.state.columns = state.columns;
    trial.expect("state", state, std::move(expected.state));
  }
  trial.run([&] {
    ops::GatedDelta op{c.shape, in.documents, in.tensors(), y};
    if (c.state)
      op.state = Tensor::matrix(state.storage->whole.data, DType::f32, state_rows, c.shape.value_size);
    return std::vector<Op>{op};
  });
}

void check_gated_delta_backward(Trial& trial, const GatedDeltaCase& c) {
  const DeltaOperands in(trial, c);
  const int64_t heads = c.shape.value_heads, key_columns = in.qkv[0].columns;
  const Operand dy = trial.per_token("dy", in.qkv[2].columns, uniform());
  reference::GatedDeltaResults expected =
      reference::gated_delta(c.shape, trial.setting().dtype, c.lengths, in.values({}, dy));
  const std::vector<Operand> dqkv = declare_parts(
      trial, {{"dq", key_columns, poison()}, {"dk", key_columns, poison()}, {"dv", dy.columns, poison()}},
      c.fused);
  const std::vector<Operand> dab =
      declare_parts(trial, {{"da", heads, poison()}, {"db", heads, poison()}}, c.fused);
  trial.expect("dq", dqkv[0], std::move(expected.dq));
  trial.expect("dk", dqkv[1], std::move(expected.dk));
  trial.expect("dv", dqkv[2], std::move(expected.dv));
  trial.expect("da", dab[0], std::move(expected.da));
  trial.expect("db", dab[1], std::move(expected.db));
  const Operand da_log = parameter_gradient(trial, "da_log", std::move(expected.da_log), c.gradients,
                                            ParameterGradients::first_only);
  const Operand ddt_bias = parameter_gradient(trial, "ddt_bias", std::move(expected.ddt_bias), c.gradients,
                                              ParameterGradients::second_only);
  trial.run([&] {
    return std::vector<Op>{ops::GatedDeltaBackward{c.shape, in.documents, in.tensors(), dy, dqkv[0], dqkv[1],
                                                   dqkv[2], dab[0], dab[1], da_log, ddt_bias,
                                                   c.gradients == ParameterGradients::accumulated}};
  });
}

}  // namespace strata::conformance
