#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "core/device.h"
#include "core/error.h"
#include "core/unit_cost.h"
#include "models/activations.h"
#include "models/parameter_group.h"

namespace strata::models {

// Any run of tokens that a rank holds is a multiple of this, which keeps every activation aligned.
constexpr int64_t kTokenMultiple = 16;

// `transformers` rounds the scale of an embedding so, and models are trained with that.
inline float rounded_to(DType dtype, float value) {
  return dtype == DType::bf16 ? bf16_to_float(float_to_bf16(value)) : value;
}

// The largest micro-batch of a job.
struct BatchShape {
  int64_t tokens = 0;
  int64_t token_multiple = kTokenMultiple;  // so that it holds in every tensor-parallel group of the job
  int64_t sequence_length = 0;
  int64_t logit_tokens = 0;   // the head holds the logits of this many tokens at a time
  DType dtype = DType::f32;   // the working dtype
  bool fp8_products = false;  // in the blocks' linear layers, beside a working dtype of bf16
};

// One micro-batch on the device: a flat run of T tokens, cut into documents. The head scores S rows: either
// all T tokens, or only those with a target, in order, and then some padding.
struct Batch {
  ConstTensor ids;        // [T] i32
  ConstTensor positions;  // [T] i32, from 0 in each document; but see Model::longest_short_document
  ConstTensor targets;    // [S] i32
  ConstTensor weights;    // [S] fp32: gradients are those of the rows' losses, each times its weight
  ops::Documents documents;
  int64_t real_tokens = 0;  // the rest is padding

  // These two are empty where every token is scored.
  ConstTensor token_of_row;  // [S] i32, or -1 for padding
  ConstTensor row_of_token;  // [T] i32, or -1 for a token without a target

  // With expert parallelism: the most tokens of any micro-batch of the step, which all replicas exchange.
  int64_t most_tokens = 0;

  int64_t tokens() const { return ids.columns; }
  int64_t exchanged_tokens() const { return std::max(tokens(), most_tokens); }
  int64_t scored_rows() const { return targets.columns; }
};

// A second stream for kernels, which works while the unit's own is in a collective.
class SideStream {
 public:
  static constexpr int kMostMarks = 4;

  virtual ~SideStream() = default;

  virtual Stream& stream() = 0;

  // Marks the start of each of the next `count` collectives. The marks count from 0.
  virtual void mark_next(int count) = 0;
  virtual void collective_starts() = 0;

  // What is queued on the side stream from now on starts no sooner than that collective.
  virtual void follow(int mark) = 0;

  // The unit's own stream waits for the side stream.
  virtual void join() = 0;
};

// Everything one call of a unit may touch. The caller binds what the call needs and leaves the rest empty.
struct UnitContext {
  Stream* stream = nullptr;
  BatchShape shape;
  Batch batch;
  TensorShare share;
  Communicator* tensor_group = nullptr;  // may be null for a whole model
  SideStream* side = nullptr;            // if the share overlaps
  ConstTensor constants;                 // Model::constants
  std::span<const BoundGroup> groups;    // as listed in UnitCost::groups
  std::array<std::byte*, kRegionCount> regions = {};

  ConstTensor input, d_output;  // [the tokens that the rank holds, UnitCost::output_columns of their unit]
  Tensor output, d_input;

  // For sublayers: the columns of the block's input that follow the stream's. See models/skips.h.
  ConstTensor skipped;
  Tensor d_skipped;

  // For generation: what the unit remembers of the tokens before this micro-batch, such as keys and values.
  // After any such tokens, the micro-batch has one real token.
  std::byte* cache = nullptr;
  int64_t cached_tokens = 0;

  // For experts.
  int piece = 0;                         // of UnitCost::pieces
  Communicator* expert_group = nullptr;  // may be null without expert parallelism
  ConstTensor expert_places;             // Model::expert_places, i32
  Tensor loads;                          // [ModelCost::load_count] f64, in a training step's forward pass
  float imbalance_weight = 0;            // in the loss, of each token's imbalance at each router

  // For products in FP8: the latest matrix of this call whose maxima were found as it was written.
  ops::RowMaxima known_maxima;

  // For the head.
  Tensor loss;  // [1] f64: the sum over the target tokens in this rank's part of the vocabulary
  bool accumulate_loss = false;
  float z_loss = 0;    // as in ops::CrossEntropy
  Tensor last_logits;  // [vocabulary] fp32, of the last real token

  void launch(const Op& op) const { stream->launch(op); }

  // These are empty for an absent view, and the gradient for a frozen one. A quantized weight has no data.
  ConstTensor weight(const ParameterView& view) const {
    if (view.spec.is_quantized()) return ConstTensor::matrix(nullptr, shape.dtype, view.rows, view.columns);
    return view.rows == 0 ? ConstTensor() : group_of(view).weight(view);
  }
  QuantizedWeight quantized(const ParameterView& view) const {
    return view.rows == 0 ? QuantizedWeight() : group_of(view).quantized(view);
  }
  Tensor gradient(const ParameterView& view) const {
    return view.rows == 0 ? Tensor() : group_of(view).gradient(view);
  }
  bool accumulates(const ParameterView& view) const { return group_of(view).accumulate; }

  // For kernels that add to only a part of a gradient: zeroes it if it holds garbage.
  Tensor started_gradient(const ParameterView& view) const {
    if (!gradient(view).empty() && !accumulates(view)) launch(ops::Zero{gradient(view)});
    return gradient(view);
  }

  const BoundGroup& group_of(const ParameterView& view) const {
    for (const BoundGroup& bound : groups) {
      if (bound.group->spec() == view.spec) return bound;
    }
    fail_check("the view's group is bound", __FILE__, __LINE__);
  }

  Tensor operator[](const Activation& activation) const {
    std::byte* start = regions[static_cast<int>(activation.region)];
    const Values values = activation.values;
    const int64_t tokens = batch.tokens(), exchanged = batch.exchanged_tokens();
    return Tensor::matrix(
        start + activation.before.bytes(tokens, exchanged, share, shape.dtype),
        values == Values::fp32 || values == Values::exchanged_fp32 ? DType::f32 : shape.dtype,
        values == Values::held        ? share.held_tokens(tokens)
        : values >= Values::exchanged ? exchanged
                                      : tokens,
        activation.columns);
  }
};

// A piece of a model: the embedding, a block or the head. It owns no memory and keeps no state. Each call
// only queues kernels and collectives on the context's streams.
class Unit {
 public:
  virtual ~Unit() = default;

  virtual UnitCost cost(const BatchShape& shape) const = 0;

  // input -> output, kept, cheap. With no output bound it only restores kept and cheap.
  virtual void forward(const UnitContext& context) const = 0;

  // input, kept -> cheap
  virtual void restore_cheap(const UnitContext& /*context*/) const {}

  // d_output, input, kept, cheap -> d_input, pending, and the gradients of norms and experts, which fall out
  // of it.
  virtual void backward_input(const UnitContext& /*context*/) const {}

  // d_output, cheap, pending -> every other gradient. It needs no weights. In a block it may be given the
  // side stream as its own, and then runs beside the backward_input that was queued last.
  virtual void backward_weights(const UnitContext& /*context*/) const {}
};

}  // namespace strata::models
