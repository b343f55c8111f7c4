#pragma once

// Every kernel of a back end, as plain data. Shapes use T for tokens.
//
// "Working" tensors of one op (activations, their gradients, weights) share a dtype, fp32 or bf16. Sums are
// taken in fp32 or better and rounded once. Gradients of weights are made in fp32. Any matrix may have a
// stride and any size, and is aligned only to its element; back ends are fastest at multiples of 16 bytes.
// Outputs hold garbage, NaN included, unless the op accumulates. Operands overlap only where stated.
// The same op on the same device and thread count gives the same bits, unless the device says otherwise.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "core/expert_ops.h"
#include "core/fp8_ops.h"
#include "core/quantized.h"
#include "core/range.h"
#include "core/tensor.h"
#include "core/transport_ops.h"

namespace strata {

constexpr int32_t kNoTarget = -100;

namespace ops {

// y = x weight^T + bias + residual
struct Linear {
  ConstTensor x;         // [T, in]
  ConstTensor weight;    // [out, in]
  ConstTensor bias;      // [out], optional
  ConstTensor residual;  // [T, out], optional; may be y
  Tensor y;              // [T, out]; without a bias and a residual it may be fp32, whatever x is

  QuantizedWeight quantized;  // optional
};

// dx (+)= dy weight
struct LinearBackwardInput {
  ConstTensor dy;      // [T, out]
  ConstTensor weight;  // [out, in]
  Tensor dx;           // [T, in]
  bool accumulate = false;
  QuantizedWeight quantized;  // optional
};

// dweight (+)= dy^T x, and dbias (+)= the column sums of dy.
struct LinearBackwardWeights {
  ConstTensor dy;  // [T, out]
  ConstTensor x;   // [T, in]
  Tensor dweight;  // [out, in] fp32
  Tensor dbias;    // [out] fp32, optional
  bool accumulate = false;
};

enum class NormKind : uint8_t { rms, layer };

// Normalises each run of `width` columns, so one op serves a whole row or each head in it.
struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  ConstTensor x;       // [T, n * width]
  ConstTensor weight;  // [width]; empty: zeros
  ConstTensor bias;    // [width], optional
  Tensor y;            // [T, n * width]
  float offset = 0;    // is added to the weight, in fp32
  int64_t width = weight.columns;
};

// dx = the norm's gradient + dresidual. The statistics are taken from x again, which is read anyway.
struct NormBackward {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  ConstTensor x;            // [T, n * width]
  ConstTensor weight;       // [width]
  ConstTensor dy;           // [T, n * width]
  ConstTensor dresidual;    // [T, n * width], optional
  Tensor dx;                // [T, n * width], may be dy
  Tensor dweight;           // [width] fp32, optional
  Tensor dbias;             // [width] fp32, optional
  bool accumulate = false;  // into dweight and dbias
  float offset = 0;         // as in Norm
  int64_t width = weight.columns;
};

// Rotates the first 2 h elements of each head in place: elements (i, i + h) go from (a, b) to
// (a cos - b sin, b cos + a sin). `backward` negates sin.
struct Rope {
  Tensor x;               // [T, heads * head_size]
  ConstTensor positions;  // [T] i32
  ConstTensor table;      // [positions, 2 h] fp32: h cosines, then h sines
  bool backward = false;
  int64_t head_size = table.columns;
  bool adjacent = false;  // the pairs are the elements (2 i, 2 i + 1) instead
};

// Copies `shared` into the first elements of each head, and leaves the others alone. `backward` makes
// `shared` the sum of those elements over the heads.
struct RepeatHeads {
  Tensor shared;  // [T, at most head_size]
  Tensor heads;   // [T, heads * head_size]
  int64_t head_size = 0;
  bool backward = false;
};

// Where each document of a micro-batch starts: count + 1 increasing offsets, from 0 to T.
struct Documents {
  ConstTensor offsets;                    // [count + 1] i32, on the device
  const int32_t* host_offsets = nullptr;  // the same on the host; valid until the stream has passed the op
  int64_t max_length = 0;                 // no document of this job is longer

  int64_t count() const { return offsets.columns - 1; }
};

struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;            // query head h uses key/value head h / (heads / kv_heads)
  int64_t head_size = 0;           // of queries and keys: any even number
  int64_t window = 0;              // a query sees this many positions, ending at its own; 0: all earlier ones
  float scale = 0;                 // multiplies the scores
  int64_t value_size = head_size;  // any even number
  float cap = 0;                   // if positive, a scaled score s becomes cap * tanh(s / cap)
  bool has_sinks = false;  // each head's softmax has one more score, which is learned and has no value

  bool is_plain() const { return value_size == head_size && cap == 0 && !has_sinks; }
  bool operator==(const AttentionShape&) const = default;
};

// Causal attention within each document.
struct Attention {
  AttentionShape shape;
  Documents documents;
  ConstTensor q;       // [T, heads * head_size]
  ConstTensor k;       // [T, kv_heads * head_size]
  ConstTensor v;       // [T, kv_heads * value_size]
  Tensor y;            // [T, heads * value_size]
  Tensor log_sum_exp;  // [T, heads] fp32, contiguous: of each softmax's scores, with its sink
  ConstTensor sinks;   // [heads], if the shape has them
};

struct AttentionBackward {
  AttentionShape shape;
  Documents documents;
  ConstTensor q, k, v, y, log_sum_exp;  // as in Attention
  ConstTensor dy;
  Tensor dq, dk, dv;
  ConstTensor sinks;
  Tensor dsinks;            // [heads] fp32, optional
  bool accumulate = false;  // into dsinks
};

// Attention for one query, over all n keys. It does not read the shape's window.
struct CachedAttention {
  AttentionShape shape;
  ConstTensor q;      // [1, heads * head_size]
  ConstTensor k;      // [n, kv_heads * head_size]
  ConstTensor v;      // [n, kv_heads * value_size]
  Tensor y;           // [1, heads * value_size]
  ConstTensor sinks;  // as in Attention
};

// A short causal convolution of each channel, within each document:
// y[t, c] = f(bias[c] + the sum over j of weight[c, j] * x[t - (taps - 1) + j, c]), with f SiLU or nothing.
struct Convolution {
  static constexpr int64_t kMostTaps = 8;

  Documents documents;
  ConstTensor x;       // [T, channels]; zeros precede each document
  ConstTensor weight;  // [channels, taps]
  ConstTensor bias;    // [channels], optional
  bool silu = false;
  Tensor y;             // [T, channels]
  ConstTensor history;  // [taps - 1, channels], optional: the rows of x that precede the first document
};

struct ConvolutionBackward {
  Documents documents;
  ConstTensor x, weight, bias;  // as in Convolution
  bool silu = false;
  ConstTensor dy;
  Tensor dx;
  Tensor dweight;           // [channels, taps] fp32, optional
  Tensor dbias;             // [channels] fp32, optional
  bool accumulate = false;  // into dweight and dbias
};

struct DeltaShape {
  static constexpr int64_t kMostSize = 256;

  int64_t key_heads = 0;
  int64_t value_heads = 0;  // value head h uses query/key head h / (value_heads / key_heads)
  int64_t key_size = 0;
  int64_t value_size = 0;

  // Forward: the state is read for the key and for the query, and updated.
  double flops_per_token() const { return 6.0 * static_cast<double>(value_heads * key_size * value_size); }
  bool operator==(const DeltaShape&) const = default;
};

// The gated delta rule. Each value head has a state S, [key_size, value_size], which is zero at the start of
// each document. With unit(x) = x / sqrt(sum(x^2) + 1e-6), each token does:
//   S = S * exp(-exp(a_log) * softplus(a + dt_bias))
//   S = S + sigmoid(b) * unit(k) (v - S^T unit(k))^T
//   y = S^T unit(q) / sqrt(key_size)
struct DeltaInputs {
  ConstTensor q, k;            // [T, key_heads * key_size]
  ConstTensor v;               // [T, value_heads * value_size]
  ConstTensor a, b;            // [T, value_heads]
  ConstTensor a_log, dt_bias;  // [value_heads]
};

struct GatedDelta {
  DeltaShape shape;
  Documents documents;
  DeltaInputs in;
  Tensor y;  // [T, value_heads * value_size]

  // For generation: the first document starts from this state, and leaves its own last one here.
  Tensor state;  // [value_heads * key_size, value_size] fp32, contiguous, optional
};

// It finds the states again, in scratch that is linear in T.
struct GatedDeltaBackward {
  DeltaShape shape;
  Documents documents;
  DeltaInputs in;
  ConstTensor dy;
  Tensor dq, dk, dv, da, db;
  Tensor da_log, ddt_bias;  // [value_heads] fp32, each optional
  bool accumulate = false;  // into da_log and ddt_bias
};

// The last two serve only with a `factor`.
enum class ActivationKind : uint8_t { gelu_tanh, silu, sigmoid, identity };

// y = f(x) * factor when x is as wide as y. When it is twice as wide it is [gate | up], and y = f(gate) * up.
struct Activation {
  ActivationKind kind = ActivationKind::silu;
  ConstTensor x;       // [T, width] or [T, 2 * width]
  Tensor y;            // [T, width]
  ConstTensor factor;  // [T, width], optional

  // What multiplies f's result, if anything does.
  ConstTensor multiplier() const {
    return x.columns > y.columns ? x.slice_columns(y.columns, y.columns) : factor;
  }
};

struct ActivationBackward {
  ActivationKind kind = ActivationKind::silu;
  ConstTensor x;
  ConstTensor dy;
  Tensor dx;  // shaped as x; where that is dy's shape, it may be dy
  ConstTensor factor;
  Tensor dfactor;  // with a factor; it may be dy, unless dx is

  ConstTensor multiplier() const {
    return x.columns > dy.columns ? x.slice_columns(dy.columns, dy.columns) : factor;
  }
  Tensor d_multiplier() const {
    return x.columns > dy.columns ? dx.slice_columns(dy.columns, dy.columns) : dfactor;
  }
};

// y[t] (+)= table[ids[t]]
struct Embedding {
  ConstTensor ids;    // [T] i32
  ConstTensor table;  // [entries, width]
  Tensor y;           // [T, width]
  bool accumulate = false;
  std::optional<Range> held;  // the table starts with the rows of these ids; any other id's row is zeros
};

// dtable[ids[t]] += dy[t], in a fixed order. Other rows are left alone.
struct EmbeddingBackward {
  ConstTensor ids;            // [T] i32
  ConstTensor dy;             // [T, width]
  Tensor dtable;              // [entries, width] fp32
  int32_t skipped_id = -1;    // tokens with this id add nothing
  std::optional<Range> held;  // as in Embedding
};

// losses[t] = -log softmax(logits[t, :classes])[targets[t]], or 0 for kNoTarget. With `backward`, the
// logits are replaced by weights[t] * d losses[t] / d logits, which is 0 in the padding columns.
struct CrossEntropy {
  Tensor logits;        // [T, classes + padding]
  ConstTensor targets;  // [T] i32
  int64_t classes = 0;
  Tensor losses;  // [T] fp32
  bool backward = false;
  ConstTensor weights;  // [T] fp32; empty: ones
  float cap = 0;     // if positive, the logits are a SoftCap's results, and the gradient is that of its input
  float z_loss = 0;  // the gradient is also that of z_loss * logsumexp(logits)^2, which `losses` leave out
};

// The next two are CrossEntropy in two passes, where each rank has the logits of a part of the classes.

// normalisers[t] = (m, the sum of exp(logits[t, :classes] - m)), where m is the largest of those logits.
// Without classes, m is the lowest finite value.
struct SoftmaxPart {
  ConstTensor logits;  // [T, classes + padding]
  int64_t classes = 0;
  Tensor normalisers;  // [T, 2] fp32
};

// As CrossEntropy, but losses[t] is 0 unless targets[t] is among `classes`, so the parts' losses add up.
struct CrossEntropyPart {
  Tensor logits;        // [T, classes.count + padding]
  ConstTensor targets;  // [T] i32
  Range classes;
  ConstTensor normalisers;  // [parts * T, 2] fp32: those of every part, one after another
  Tensor losses;            // [T] fp32
  bool backward = false;
  ConstTensor weights;  // [T] fp32; empty: ones
  float cap = 0;
  float z_loss = 0;
};

// y = cap * tanh(y / cap)
struct SoftCap {
  float cap = 1;
  Tensor y;
};

// total (+)= the sum of x, or of its squares: fixed chunks in a fixed order, whatever the thread count.
// A NaN or infinity in x gives a total that is not finite.
struct Sum {
  ConstTensor x;  // [n] fp32
  bool squares = false;
  Tensor total;  // [1] f64
  bool accumulate = false;
};

// One update. Every back end performs exactly these fp32 operations, each rounded, none fused:
//   g = gradient * gradient_scale
//   m = m + (g - m) * one_minus_beta1
//   v = v * beta2 + (g * g) * one_minus_beta2
//   w = w * decay                                  (the first `decayed_elements` only)
//   w = w - step_size * (m / (sqrt(v) * inverse_sqrt_correction2 + epsilon))
struct AdamWCoefficients {
  float gradient_scale = 1;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float decay = 1;                     // 1 - rate * weight decay
  float step_size = 0;                 // rate / (1 - beta1^t)
  float inverse_sqrt_correction2 = 1;  // 1 / sqrt(1 - beta2^t)
  float epsilon = 0;
};

// The master weights, m and v go to bf16 as core/stochastic_rounding.h specifies, after all the arithmetic.
// The random bits depend only on `rounding_key`, on first_element + i and on which of the three is stored, so
// every back end gives the same result, however a slab is cut into ops.
//
// 8-bit moments are decoded first, and encoded after the weight's update, as core/dynamic8.h specifies. Both
// of an element's become 0 unless both are finite.
struct AdamW {
  AdamWCoefficients coefficients;
  int64_t decayed_elements = 0;  // counted from this op's element 0
  uint64_t rounding_key = 0;     // a new one for each slab and step
  int64_t first_element = 0;     // where this op's element 0 lies in the slab
  ConstTensor gradient;          // [n] fp32 or bf16
  Tensor master;                 // [n] fp32 or bf16
  Tensor m, v;                   // [n], both fp32, both bf16, or dynamic8 and unsigned_dynamic8
  Tensor working;                // [n] bf16, optional beside fp32 master weights: those, rounded to nearest

  // What 8-bit moments need.
  bool suits_8_bits() const {
    return m.dtype == DType::dynamic8 && v.dtype == DType::unsigned_dynamic8 && master.dtype == DType::f32 &&
           first_element % kDynamic8Elements == 0 && master.columns % kDynamic8Elements == 0;
  }
};

// y = x, between any two of fp32 and bf16.
struct Convert {
  ConstTensor x;  // [rows, columns]
  Tensor y;
};

// y += x, in fp32 or bf16.
struct Add {
  ConstTensor x;  // [rows, columns]
  Tensor y;
};

// y *= factor * stored_factor, in fp32 or bf16.
struct Scale {
  float factor = 1;
  Tensor y;
  ConstTensor stored_factor;  // [1], optional
};

struct Zero {
  Tensor y;  // contiguous, any dtype
};

// The next two are LoRA's products, from a wide matrix to a narrow one and back, for all the modules that
// share an input. Forward they multiply by A and then by each B, and backward by each B and then by A.

// Each matrix joins some columns of the wide matrix to some of the narrow one. No two share any of either.
struct LoraMatrices {
  struct Matrix {
    ConstTensor weight;  // [out, in] and transposed, as in Linear; backward, as in LinearBackwardInput
    Range wide, narrow;
  };
  static constexpr int kMost = 4;  // the input projections of the delta rule

  std::array<Matrix, kMost> places;
  int count = 0;
  bool backward = false;

  std::span<const Matrix> all() const { return std::span(places).first(count); }
};

// narrow[:, m.narrow] = scale * x[:, m.wide] m.weight, for each matrix m. It may be rounded before the scale
// too.
struct LoraShrink {
  ConstTensor x;  // [T, any]
  LoraMatrices matrices;
  float scale = 1;
  Tensor narrow;  // [T, the matrices' narrow columns]
  Convert copy;   // optional: between two other matrices of narrow's shape and dtype, to save it a launch
};

// y[:, m.wide] = narrow[:, m.narrow] m.weight, for each matrix m. Other columns are left alone. The frozen
// product is added to this term, not the reverse: a y that is already rounded would swallow a small one.
struct LoraExpand {
  ConstTensor narrow;
  LoraMatrices matrices;
  Tensor y;  // [T, any]
};

}  // namespace ops

using Op =
    std::variant<ops::Linear, ops::LinearBackwardInput, ops::LinearBackwardWeights, ops::Norm,
                 ops::NormBackward, ops::Rope, ops::Attention, ops::AttentionBackward, ops::Activation,
                 ops::ActivationBackward, ops::Embedding, ops::EmbeddingBackward, ops::CrossEntropy,
                 ops::SoftmaxPart, ops::CrossEntropyPart, ops::Sum, ops::AdamW, ops::Convert, ops::Add,
                 ops::Zero, ops::Scale, ops::CachedAttention, ops::LoraShrink, ops::LoraExpand, ops::SoftCap,
                 ops::Convolution, ops::ConvolutionBackward, ops::GatedDelta, ops::GatedDeltaBackward,
                 ops::Route, ops::RouteBackward, ops::Balance, ops::SortRoutes, ops::GroupedLinear,
                 ops::GroupedLinearBackwardWeights, ops::ExpertActivation, ops::ExpertActivationBackward,
                 ops::CombineRoutes, ops::ScaleRows, ops::RepeatHeads, ops::RowMaxima, ops::Fp8Cast,
                 ops::Fp8Product, ops::SumColumns, ops::Compress, ops::SumCompressed>;

std::string_view name_of(const Op& op);

}  // namespace strata
