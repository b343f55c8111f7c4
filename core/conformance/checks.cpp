#include "core/conformance/checks.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>

#include "core/conformance/reference.h"

namespace strata::conformance {
namespace {

using Ops = std::vector<Op>;

constexpr float kNormEpsilon = 1e-5F;
constexpr float kScaleFactor = 0.37F;

// Integers below `limit`. The first two are the extremes.
Fill indices_below(int64_t limit) {
  return [limit](int64_t index, double random) {
    if (index < 2) return index == 0 ? static_cast<double>(limit - 1) : 0.0;
    return std::floor((random + 1) / 2 * limit);
  };
}

// The padding holds NaN.
Operand padded_logits(Trial& trial, const std::string& name, const CrossEntropyCase& c, int64_t classes,
                      int64_t columns) {
  return trial.per_token(name, columns, [&](int64_t index, double random) {
    return index % columns < classes ? c.centre + c.radius * random
                                     : std::numeric_limits<double>::quiet_NaN();
  });
}

Operand some_targets(Trial& trial, int64_t classes) {
  const Fill any_class = indices_below(classes);
  return trial.token_vector("targets", DType::i32, [&](int64_t index, double random) {
    return index % 5 == 2 ? kNoTarget : any_class(index, random);
  });
}

Operand parameter(Trial& trial, const std::string& name, int64_t rows, int64_t columns) {
  return trial.matrix(name, trial.setting().dtype, rows, columns, uniform());
}

// An output that replaces `input`, or has memory of its own.
Operand replacing(Trial& trial, const std::string& name, Expected expected, const Operand& input,
                  bool in_place) {
  if (!in_place) return per_token_output(trial, name, std::move(expected));
  trial.expect(name, input, std::move(expected));
  return input;
}

// Small multiples of `unit`, a power of two. Sums of their products are exact in fp32, in any order.
Fill multiples_of(double unit) {
  return [unit](int64_t, double random) { return std::round(7 * random) * unit; };
}

// What a product of such values leaves in memory.
Matrix stored(const Expected& product, DType dtype) {
  Matrix result(product.rows, product.columns);
  for (size_t i = 0; i < result.cells.size(); ++i) {
    const auto value = static_cast<float>(product.cells[i].value);
    result.cells[i] = dtype == DType::bf16 ? bf16_to_float(float_to_bf16(value)) : value;
  }
  return result;
}

struct Projections {
  Operand q, k, v;
};

Projections projections(Trial& trial, const AttentionCase& c, const std::string& prefix, const Fill& fill) {
  const int64_t width = c.shape.heads * c.shape.head_size;
  const int64_t k_width = c.shape.kv_heads * c.shape.head_size,
                v_width = c.shape.kv_heads * c.shape.value_size;
  if (!c.fused) {
    return {trial.per_token(prefix + "q", width, fill), trial.per_token(prefix + "k", k_width, fill),
            trial.per_token(prefix + "v", v_width, fill)};
  }
  const Operand all = trial.per_token(prefix + "qkv", width + k_width + v_width, fill);
  return {all.slice(0, width), all.slice(width, k_width), all.slice(width + k_width, v_width)};
}

// From sinks that take little to ones that take most.
Operand sinks_of(Trial& trial, const ops::AttentionShape& shape) {
  return shape.has_sinks ? trial.matrix("sinks", trial.setting().dtype, 1, shape.heads, uniform(4, 2))
                         : Operand{};
}

Operand norm_weight(Trial& trial, const NormCase& c) {
  return c.weightless ? Operand{} : parameter(trial, "weight", 1, c.width);
}

// With the offset, which is added in fp32.
Matrix gains_of(const Operand& weight, const NormCase& c) {
  Matrix gains = c.weightless ? Matrix(1, c.width) : weight.values();
  for (double& gain : gains.cells) gain = static_cast<float>(gain) + c.offset;
  return gains;
}

Matrix side_by_side(const Matrix& left, const Matrix& right) {
  Matrix both(left.rows, left.columns + right.columns);
  for (int64_t t = 0; t < both.rows; ++t) {
    for (int64_t i = 0; i < both.columns; ++i)
      both(t, i) = i < left.columns ? left(t, i) : right(t, i - left.columns);
  }
  return both;
}

Expected columns_of(const Expected& all, Range columns) {
  Expected some(all.rows, columns.count);
  for (int64_t t = 0; t < all.rows; ++t) std::copy_n(&all(t, columns.first), columns.count, &some(t, 0));
  return some;
}

}  // namespace

Operand total(Trial& trial, const std::string& name, Expected sum, bool accumulate, DType dtype) {
  const Operand output = trial.matrix(name, dtype, sum.rows, sum.columns, accumulate ? uniform() : poison());
  const Matrix initial = output.values();
  const auto repeats = static_cast<double>(trial.setting().repeats);
  // Equal terms round alike, so over repeats the errors add up in a line and not in a random walk.
  const double growth = 1 + (repeats - 1) / 4;
  const double error = sum_error(trial.setting().tokens) * growth;
  for (size_t i = 0; i < sum.cells.size(); ++i) {
    Bounded& cell = sum.cells[i];
    cell = {cell.value * repeats, cell.error * repeats * growth};
    if (accumulate) cell += {initial.cells[i], cell.error == 0 ? 0 : error * std::abs(initial.cells[i])};
  }
  trial.expect(name, output, std::move(sum));
  return output;
}

Operand per_token_output(Trial& trial, const std::string& name, Expected expected) {
  const Operand output = trial.per_token(name, expected.columns, poison());
  trial.expect(name, output, std::move(expected));
  return output;
}

void check_linear(Trial& trial, const LinearCase& c) {
  const Operand x = trial.per_token("x", c.in, uniform());
  const Operand weight = parameter(trial, "weight", c.out, c.in);
  const Operand bias = c.bias ? parameter(trial, "bias", 1, c.out) : Operand{};
  const Operand residual = c.residual ? trial.per_token("residual", c.out, uniform()) : Operand{};
  const Operand y =
      replacing(trial, "y", reference::linear(x.values(), weight.values(), bias.values(), residual.values()),
                residual, c.in_place);
  trial.run([&] { return Ops{ops::Linear{x, weight, bias, residual, y}}; });
}

void check_linear_to_fp32(Trial& trial, const LinearCase& c) {
  const Operand x = trial.per_token("x", c.in, uniform());
  const Operand weight = parameter(trial, "weight", c.out, c.in);
  const Operand y = trial.per_token("y", DType::f32, c.out, poison(), trial.setting().layout);
  trial.expect("y", y, reference::linear(x.values(), weight.values()));
  trial.run([&] { return Ops{ops::Linear{x, weight, {}, {}, y}}; });
}

void check_linear_backward_input(Trial& trial, const LinearCase& c) {
  const Operand dy = trial.per_token("dy", c.out, uniform());
  const Operand weight = parameter(trial, "weight", c.out, c.in);
  const Operand earlier = c.in_place ? trial.per_token("dx", c.in, uniform()) : Operand{};
  const Operand dx =
      replacing(trial, "dx",
                reference::linear(dy.values(), reference::transposed(weight.values()), {}, earlier.values()),
                earlier, c.in_place);
  trial.run([&] { return Ops{ops::LinearBackwardInput{dy, weight, dx, c.in_place}}; });
}

void check_linear_backward_weights(Trial& trial, const LinearCase& c) {
  const Operand dy = trial.per_token("dy", c.out, uniform());
  const Operand x = trial.per_token("x", c.in, uniform());
  Expected product = reference::linear(reference::transposed(dy.values()), reference::transposed(x.values()));
  const Operand dweight = total(trial, "dweight", std::move(product), c.accumulate);
  const Operand dbias =
      c.bias ? total(trial, "dbias", reference::column_sums(dy.values()), c.accumulate) : Operand{};
  trial.run([&] { return Ops{ops::LinearBackwardWeights{dy, x, dweight, dbias, c.accumulate}}; });
}

void check_norm(Trial& trial, const NormCase& c) {
  const Operand x = trial.per_token("x", c.heads * c.width, uniform(c.radius, c.centre));
  const Operand weight = norm_weight(trial, c);
  const Operand bias = c.bias ? parameter(trial, "bias", 1, c.width) : Operand{};
  const Operand y = per_token_output(
      trial, "y", reference::norm(c.kind, kNormEpsilon, x.values(), gains_of(weight, c), bias.values()));
  trial.run([&] { return Ops{ops::Norm{c.kind, kNormEpsilon, x, weight, bias, y, c.offset, c.width}}; });
}

void check_norm_backward(Trial& trial, const NormCase& c) {
  const int64_t columns = c.heads * c.width;
  const Operand x = trial.per_token("x", columns, uniform(c.radius, c.centre));
  const Operand weight = norm_weight(trial, c);
  const Operand dy = trial.per_token("dy", columns, uniform());
  const Operand dresidual = c.residual ? trial.per_token("dresidual", columns, uniform()) : Operand{};
  reference::NormGradients expected = reference::norm_backward(
      c.kind, kNormEpsilon, x.values(), gains_of(weight, c), dy.values(), dresidual.values());
  const Operand dx = replacing(trial, "dx", std::move(expected.dx), dy, c.in_place);
  const Operand dweight =
      c.frozen ? Operand{} : total(trial, "dweight", std::move(expected.dweight), c.accumulate);
  const Operand dbias = c.bias ? total(trial, "dbias", std::move(expected.dbias), c.accumulate) : Operand{};
  trial.run([&] {
    return Ops{ops::NormBackward{c.kind, kNormEpsilon, x, weight, dy, dresidual, dx, dweight, dbias,
                                 c.accumulate, c.offset, c.width}};
  });
}

void check_rope(Trial& trial, const RopeCase& c) {
  constexpr int64_t kPositions = 50;
  const Operand x = trial.per_token("x", c.heads * c.head_size, uniform());
  const Operand positions = trial.token_vector("positions", DType::i32, indices_below(kPositions));
  const Operand table = trial.matrix("table", DType::f32, kPositions, c.rotated, uniform());
  trial.expect(
      "x", x,
      reference::rope(x.values(), positions.values(), table.values(), c.backward, c.head_size, c.adjacent));
  trial.run([&] { return Ops{ops::Rope{x, positions, table, c.backward, c.head_size, c.adjacent}}; });
}

void check_repeat_heads(Trial& trial, const RepeatCase& c) {
  const Operand shared = trial.per_token("shared", c.shared, uniform());
  const Operand heads = trial.per_token("heads", c.heads * c.head_size, uniform());
  for (int64_t head = 0; head < c.heads; ++head)
    trial.expect("heads", heads.slice(head * c.head_size, c.shared), reference::exactly(shared.values()));
  trial.run([&] { return Ops{ops::RepeatHeads{shared, heads, c.head_size}}; });
}

void check_repeat_heads_backward(Trial& trial, const RepeatCase& c) {
  const Operand heads = trial.per_token("heads", c.heads * c.head_size, uniform());
  Matrix picks(c.shared, heads.columns);
  for (int64_t i = 0; i < c.heads * c.shared; ++i)
    picks(i % c.shared, i / c.shared * c.head_size + i % c.shared) = 1;
  const Operand shared = per_token_output(trial, "shared", reference::linear(heads.values(), picks));
  trial.run([&] { return Ops{ops::RepeatHeads{shared, heads, c.head_size, true}}; });
}

void check_attention(Trial& trial, const AttentionCase& c) {
  std::vector<int32_t> starts{0};
  for (int64_t repeat = 0; repeat < trial.setting().repeats; ++repeat) {
    for (const int32_t length : c.lengths) starts.push_back(starts.back() + length);
  }
  const Operand offsets = trial.matrix("offsets", DType::i32, 1, std::ssize(starts),
                                       [&](int64_t index, double) { return starts[index]; });
  const int64_t max_length = *std::max_element(c.lengths.begin(), c.lengths.end());
  const Projections in = projections(trial, c, "", uniform(c.radius));
  const Operand sinks = sinks_of(trial, c.shape);
  const Operand dy = trial.per_token("dy", c.shape.heads * c.shape.value_size, uniform());

  const DType dtype = trial.setting().dtype;
  reference::AttentionResults expected = reference::attention(
      c.shape, dtype, c.lengths, {in.q.values(), in.k.values(), in.v.values(), sinks.values(), dy.values()});
  const Operand y = per_token_output(trial, "y", std::move(expected.y));
  const Operand log_sum_exp =
      trial.per_token("log_sum_exp", DType::f32, c.shape.heads, poison(), Layout::dense);
  const Projections out = projections(trial, c, "d", poison());
  const Operand dsinks =
      c.shape.has_sinks ? total(trial, "dsinks", std::move(expected.dsinks), c.accumulate) : Operand{};
  trial.expect("log_sum_exp", log_sum_exp, std::move(expected.log_sum_exp));
  trial.expect("dq", out.q, std::move(expected.dq));
  trial.expect("dk", out.k, std::move(expected.dk));
  trial.expect("dv", out.v, std::move(expected.dv));

  const std::string description = trial.device().describe_attention(c.shape, dtype);
  trial.run(
      [&] {
        const ops::Documents documents{offsets, starts.data(), max_length};
        return Ops{ops::Attention{c.shape, documents, in.q, in.k, in.v, y, log_sum_exp, sinks},
                   ops::AttentionBackward{c.shape, documents, in.q, in.k, in.v, y, log_sum_exp, dy, out.q,
                                          out.k, out.v, sinks, dsinks, c.accumulate}};
      },
      description.find("not deterministic") == std::string::npos);
}

void check_cached_attention(Trial& trial, const AttentionCase& c) {
  const Projections in = projections(trial, c, "", uniform(c.radius));
  const int64_t last = trial.setting().tokens - 1;
  const Operand sinks = sinks_of(trial, c.shape);
  Expected expected = reference::cached_attention(
      c.shape, trial.setting().dtype, {in.q.values(), in.k.values(), in.v.values(), sinks.values()});
  const Operand y = trial.matrix("y", trial.setting().dtype, 1, expected.columns, poison());
  trial.expect("y", y, std::move(expected));
  trial.run([&] {
    const ConstTensor q = in.q;
    return Ops{ops::CachedAttention{c.shape, q.slice_rows(last, 1), in.k, in.v, y, sinks}};
  });
}

void check_activation(Trial& trial, const ActivationCase& c) {
  const Operand x = trial.per_token("x", c.gated ? 2 * c.width : c.width, uniform(c.radius));
  const Operand factor = c.factor ? trial.per_token("factor", c.width, uniform(c.radius)) : Operand{};
  const Operand y = per_token_output(
      trial, "y", reference::activation(c.kind, side_by_side(x.values(), factor.values()), c.width));
  trial.run([&] { return Ops{ops::Activation{c.kind, x, y, factor}}; });
}

void check_activation_backward(Trial& trial, const ActivationCase& c) {
  const Operand x = trial.per_token("x", c.gated ? 2 * c.width : c.width, uniform(c.radius));
  const Operand dy = trial.per_token("dy", c.width, uniform());
  const Operand factor = c.factor ? trial.per_token("factor", c.width, uniform(c.radius)) : Operand{};
  const Expected both =
      reference::activation_backward(c.kind, side_by_side(x.values(), factor.values()), dy.values());
  const Operand dx = replacing(trial, "dx", columns_of(both, {0, x.columns}), dy, c.in_place && !c.factor);
  const Operand dfactor =
      c.factor ? replacing(trial, "dfactor", columns_of(both, {c.width, c.width}), dy, c.in_place)
               : Operand{};
  trial.run([&] { return Ops{ops::ActivationBackward{c.kind, x, dy, dx, factor, dfactor}}; });
}

void check_pair(Trial& trial, const PairCase& c) {
  const ActivationCase& a = c.activation;
  const DType dtype = trial.setting().dtype;
  const int64_t outputs = a.gated ? 2 * a.width : a.width;
  const Operand x = trial.per_token("x", c.depth, multiples_of(0x1p-3));
  const Operand weight = trial.matrix("weight", dtype, outputs, c.depth, multiples_of(0x1p-5));
  const Operand bias = c.bias ? trial.matrix("bias", dtype, 1, outputs, multiples_of(0x1p-3)) : Operand{};
  const Matrix product = stored(reference::linear(x.values(), weight.values(), bias.values()), dtype);
  const Operand raised = per_token_output(trial, "raised", reference::exactly(product));
  const Operand y = per_token_output(trial, "y", reference::activation(a.kind, product, a.width));
  trial.run_pair([&] {
    return Ops{ops::Linear{x, weight, bias, {}, raised}, ops::Activation{a.kind, raised, y}};
  });
}

void check_pair_backward(Trial& trial, const PairCase& c) {
  const ActivationCase& a = c.activation;
  const DType dtype = trial.setting().dtype;
  const Operand dy = trial.per_token("dy", c.depth, multiples_of(0x1p-3));
  const Operand weight = trial.matrix("weight", dtype, c.depth, a.width, multiples_of(0x1p-5));
  const Operand x = trial.per_token("x", a.gated ? 2 * a.width : a.width, uniform(a.radius));
  const Matrix product =
      stored(reference::linear(dy.values(), reference::transposed(weight.values())), dtype);
  const Operand between = trial.per_token("between", a.width, poison());
  if (!a.in_place) trial.expect("between", between, {});
  const Operand dx = replacing(trial, "dx", reference::activation_backward(a.kind, x.values(), product),
                               between, a.in_place);
  trial.run_pair([&] {
    return Ops{ops::LinearBackwardInput{dy, weight, between},
               ops::ActivationBackward{a.kind, x, between, dx}};
  });
}

void check_embedding(Trial& trial, const EmbeddingCase& c) {
  const Range held = c.held.value_or(Range{0, c.entries});
  const Operand ids = trial.token_vector("ids", DType::i32, indices_below(c.entries));
  const Operand table = parameter(trial, "table", held.count + (c.held ? 1 : 0), c.width);
  const Operand y = trial.per_token("y", c.width, c.accumulate ? uniform() : poison());
  trial.expect(
      "y", y, reference::embedding(ids.values(), table.values(), held, c.accumulate ? y.values() : Matrix{}));
  trial.run([&] { return Ops{ops::Embedding{ids, table, y, c.accumulate, c.held}}; });
}

void check_embedding_backward(Trial& trial, const EmbeddingCase& c) {
  const Range held = c.held.value_or(Range{0, c.entries});
  const Operand ids = trial.token_vector("ids", DType::i32, indices_below(c.entries));
  const Operand dy = trial.per_token("dy", c.width, uniform());
  const int64_t rows = held.count + (c.held ? 1 : 0);
  const Operand dtable =
      total(trial, "dtable",
            reference::embedding_backward(ids.values(), dy.values(), rows, held, c.skipped_id), true);
  trial.run([&] { return Ops{ops::EmbeddingBackward{ids, dy, dtable, c.skipped_id, c.held}}; });
}

void check_cross_entropy(Trial& trial, const CrossEntropyCase& c) {
  const Operand logits = padded_logits(trial, "logits", c, c.classes, c.classes + c.padding);
  const Operand targets = some_targets(trial, c.classes);
  const Operand weights = trial.token_vector("weights", DType::f32, uniform());
  const Operand losses = trial.token_vector("losses", DType::f32, poison());
  reference::CrossEntropyResults expected = reference::cross_entropy(
      logits.values(), targets.values(), c.classes, weights.values(), c.cap, c.z_loss);
  trial.expect("losses", losses, std::move(expected.losses));
  if (c.backward) trial.expect("logits", logits, std::move(expected.dlogits));
  trial.run([&] {
    return Ops{ops::CrossEntropy{logits, targets, c.classes, losses, c.backward, weights, c.cap, c.z_loss}};
  });
}

void check_cross_entropy_parts(Trial& trial, const CrossEntropyCase& c) {
  const int64_t tokens = trial.setting().tokens;
  const int64_t columns = divide_up(c.classes, c.parts) + c.padding;
  std::vector<Operand> logits, losses;
  Matrix whole(tokens, c.classes);
  for (int64_t part = 0; part < c.parts; ++part) {
    const Range classes = part_of(c.classes, c.parts, part);
    logits.push_back(padded_logits(trial, "logits" + std::to_string(part), c, classes.count, columns));
    losses.push_back(trial.token_vector("losses" + std::to_string(part), DType::f32, poison()));
    const Matrix values = logits.back().values();
    for (int64_t t = 0; t < tokens; ++t)
      std::copy_n(&values(t, 0), classes.count, &whole(t, 0) + classes.first);
  }
  const Operand targets = some_targets(trial, c.classes);
  const Operand weights = trial.token_vector("weights", DType::f32, uniform());
  const Matrix target_ids = targets.values();
  const Operand normalisers = trial.matrix("normalisers", DType::f32, c.parts * tokens, 2, poison());
  trial.expect("normalisers", normalisers, {});

  const auto expected =
      reference::cross_entropy(whole, target_ids, c.classes, weights.values(), c.cap, c.z_loss);
  for (int64_t part = 0; part < c.parts; ++part) {
    const Range classes = part_of(c.classes, c.parts, part);
    Expected own_losses(1, tokens), dlogits(tokens, columns);
    for (int64_t t = 0; t < tokens; ++t) {
      if (classes.holds(static_cast<int64_t>(target_ids(0, t)))) own_losses(0, t) = expected.losses(0, t);
      std::copy_n(&expected.dlogits(t, 0) + classes.first, classes.count, &dlogits(t, 0));
    }
    trial.expect("losses", losses[part], std::move(own_losses));
    if (c.backward) trial.expect("logits", logits[part], std::move(dlogits));
  }
  trial.run([&] {
    Ops passes(2 * c.parts);
    for (int64_t part = 0; part < c.parts; ++part) {
      const Range classes = part_of(c.classes, c.parts, part);
      const Tensor all = normalisers;
      passes[part] = ops::SoftmaxPart{logits[part], classes.count, all.slice_rows(part * tokens, tokens)};
      passes[c.parts + part] = ops::CrossEntropyPart{logits[part], targets, classes, all,     losses[part],
                                                     c.backward,   weights, c.cap,   c.z_loss};
    }
    return passes;
  });
}

void check_sum(Trial& trial, const SumCase& c) {
  const Operand x = trial.token_vector("x", DType::f32, [&](int64_t index, double random) {
    return index + 1 == trial.setting().tokens ? c.last : random + 0.25;
  });
  const Operand sum = total(trial, "total", reference::sum(x.values(), c.squares), c.accumulate, DType::f64);
  trial.run([&] { return Ops{ops::Sum{x, c.squares, sum, c.accumulate}}; });
}

void check_convert(Trial& trial, const ConvertCase& c) {
  const Operand x = trial.per_token("x", c.columns, [](int64_t index, double random) {
    using Limits = std::numeric_limits<float>;
    // Two ties, one of which rounds down to even and one up; then overflow, a subnormal and the non-finite.
    constexpr std::array kEdges{0x1.01p0F, 0x1.03p0F,           Limits::max(),
                                0x1p-130F, -Limits::infinity(), Limits::quiet_NaN()};
    return index % 3 == 1 ? kEdges[index / 3 % kEdges.size()] : 100 * random;
  });
  const Operand y = trial.per_token("y", c.to, c.columns, poison(), trial.setting().layout);
  trial.expect("y", y, reference::exactly(x.values()));
  trial.run([&] { return Ops{ops::Convert{x, y}}; });
}

void check_add(Trial& trial, const ElementwiseCase& c) {
  const Operand x = trial.per_token("x", c.columns, uniform());
  const Operand y = trial.per_token("y", c.columns, uniform());
  trial.expect("y", y, reference::add(x.values(), y.values()));
  trial.run([&] { return Ops{ops::Add{x, y}}; });
}

void check_scale(Trial& trial, const ElementwiseCase& c) {
  const Operand y = trial.per_token("y", c.columns, uniform());
  Expected expected = reference::exactly(y.values());
  for (Bounded& cell : expected.cells) cell.value = static_cast<float>(cell.value) * kScaleFactor;
  trial.expect("y", y, std::move(expected));
  trial.run([&] { return Ops{ops::Scale{kScaleFactor, y}}; });
}

void check_stored_scale(Trial& trial, const ElementwiseCase& c) {
  const Operand y = trial.per_token("y", c.columns, uniform()), stored = parameter(trial, "stored", 1, 1);
  const float factor = kScaleFactor * static_cast<float>(stored.values()(0, 0));
  Expected expected = reference::exactly(y.values());
  for (Bounded& cell : expected.cells) cell.value = static_cast<float>(cell.value) * factor;
  trial.expect("y", y, std::move(expected));
  trial.run([&] { return Ops{ops::Scale{kScaleFactor, y, stored}}; });
}

void check_soft_cap(Trial& trial, const ElementwiseCase& c) {
  constexpr float kCap = 30;
  const Operand y = trial.per_token(
      "y", c.columns, [](int64_t index, double random) { return random * (index % 7 == 0 ? 1e4 : 60); });
  trial.expect("y", y, reference::soft_cap(y.values(), kCap));
  trial.run([&] { return Ops{ops::SoftCap{kCap, y}}; });
}

void check_zero(Trial& trial, const ElementwiseCase& c) {
  const Operand y = trial.per_token("y", trial.setting().dtype, c.columns, uniform(1, 3), Layout::dense);
  trial.expect("y", y, Expected(trial.setting().tokens, c.columns));
  trial.run([&] { return Ops{ops::Zero{y}}; });
}

}  // namespace strata::conformance
