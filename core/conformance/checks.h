#pragma once

// One function per op: it declares the operands, asks the reference for the outputs and runs the trial.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/conformance/trial.h"

namespace strata::conformance {

// Declares an output that sums over tokens, given the sum over one repeat.
Operand total(Trial& trial, const std::string& name, Expected sum, bool accumulate, DType dtype = DType::f32);
Operand per_token_output(Trial& trial, const std::string& name, Expected expected);

struct LinearCase {
  int64_t in = 0;
  int64_t out = 0;
  bool bias = false;
  bool residual = false;
  bool accumulate = false;
  bool in_place = false;  // y is the residual, and dx is added to
};
void check_linear(Trial& trial, const LinearCase& c);
void check_linear_to_fp32(Trial& trial, const LinearCase& c);
void check_linear_backward_input(Trial& trial, const LinearCase& c);
void check_linear_backward_weights(Trial& trial, const LinearCase& c);

struct NormCase {
  ops::NormKind kind = ops::NormKind::rms;
  int64_t width = 0;
  int64_t heads = 1;
  bool bias = false;
  bool residual = false;
  bool in_place = false;
  bool accumulate = false;
  double radius = 2;  // of x
  double centre = 0.5;
  bool frozen = false;  // the parameters get no gradients
  float offset = 0;
  bool weightless = false;
};
void check_norm(Trial& trial, const NormCase& c);
void check_norm_backward(Trial& trial, const NormCase& c);

// With RoPE of each head. These read only the kind, width, heads and bias.
void check_rotated_norm(Trial& trial, const NormCase& c);
void check_rotated_norm_backward(Trial& trial, const NormCase& c);

struct RopeCase {
  int64_t heads = 0;
  int64_t head_size = 0;
  bool backward = false;
  int64_t rotated = head_size;
  bool adjacent = false;
};
void check_rope(Trial& trial, const RopeCase& c);

struct RepeatCase {
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t shared = 0;
};
void check_repeat_heads(Trial& trial, const RepeatCase& c);
void check_repeat_heads_backward(Trial& trial, const RepeatCase& c);

struct AttentionCase {
  ops::AttentionShape shape;
  std::vector<int32_t> lengths;  // of the documents; they add up to the trial's tokens
  bool fused = false;            // q, k and v are columns of one matrix, as are their gradients
  double radius = 2;             // of q and k
  bool accumulate = false;       // into the sinks' gradient
};
// Forward and then backward, which reads what the forward pass wrote.
void check_attention(Trial& trial, const AttentionCase& c);
// The last query of a single document.
void check_cached_attention(Trial& trial, const AttentionCase& c);

struct ActivationCase {
  ops::ActivationKind kind = ops::ActivationKind::silu;
  int64_t width = 0;
  bool gated = false;
  bool in_place = false;
  double radius = 6;
  bool factor = false;  // in place, its gradient replaces dy
};
void check_activation(Trial& trial, const ActivationCase& c);
void check_activation_backward(Trial& trial, const ActivationCase& c);

// A product and its activation, launched as a pair.
struct PairCase {
  int64_t depth = 0;
  ActivationCase activation;
  bool bias = false;
};
void check_pair(Trial& trial, const PairCase& c);
void check_pair_backward(Trial& trial, const PairCase& c);

struct LoraCase {
  int64_t in = 0;
  std::vector<int64_t> outs;  // of each module
  int64_t rank = 0;
  int64_t gap = 0;     // columns that no matrix has, before each one's of a wide matrix
  bool apart = false;  // the two ops are not launched as a pair
};
// LoraShrink, and then LoraExpand of its result.
void check_lora(Trial& trial, const LoraCase& c);
void check_lora_backward(Trial& trial, const LoraCase& c);

// A product, its adapters and its activation. The depth and the rank add up to at most 256.
struct AdaptedPairCase {
  int64_t depth = 0;
  int64_t rank = 0;
  ActivationCase activation;
};
void check_adapted_pair(Trial& trial, const AdaptedPairCase& c);
void check_adapted_pair_backward(Trial& trial, const AdaptedPairCase& c);

struct EmbeddingCase {
  int64_t entries = 0;
  int64_t width = 0;
  bool accumulate = false;
  int32_t skipped_id = -1;
  std::optional<Range> held;  // of the entries
};
void check_embedding(Trial& trial, const EmbeddingCase& c);
void check_embedding_backward(Trial& trial, const EmbeddingCase& c);

struct CrossEntropyCase {
  int64_t classes = 0;
  int64_t padding = 0;
  bool backward = false;
  double radius = 6;
  double centre = 0;
  int64_t parts = 1;
  float cap = 0;
  float z_loss = 0;
};
void check_cross_entropy(Trial& trial, const CrossEntropyCase& c);
// Both passes over each part, held to the reference for the whole. The trial has no repeats.
void check_cross_entropy_parts(Trial& trial, const CrossEntropyCase& c);

// In the next two, the trial's tokens are the vectors' elements.
struct SumCase {
  bool squares = false;
  bool accumulate = false;
  double last = 1;  // the last element
};
void check_sum(Trial& trial, const SumCase& c);

struct AdamWCase {
  int64_t decayed_elements = 0;  // with repeats: none or all
  bool first_step = false;
  DType gradient = DType::f32;
  DType moments = DType::f32;
  bool one_copy = false;  // the master weights have the trial's dtype
  int64_t first_element = 0;
  bool extremes = false;  // some results are NaN, infinite, nearly so, or subnormal
};
// The trial's dtype is that of the weights that a model would compute with. With repeats, no state is bf16.
void check_adamw(Trial& trial, const AdamWCase& c);
// With 8-bit moments and fp32 master weights: whole blocks, and no repeats.
void check_adamw8(Trial& trial, const AdamWCase& c);

struct ConvertCase {
  int64_t columns = 0;
  DType to = DType::f32;
};
void check_convert(Trial& trial, const ConvertCase& c);

struct ElementwiseCase {
  int64_t columns = 0;
};
void check_add(Trial& trial, const ElementwiseCase& c);
void check_scale(Trial& trial, const ElementwiseCase& c);
void check_stored_scale(Trial& trial, const ElementwiseCase& c);
void check_soft_cap(Trial& trial, const ElementwiseCase& c);
void check_zero(Trial& trial, const ElementwiseCase& c);

}  // namespace strata::conformance
