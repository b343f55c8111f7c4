#include "models/layers/gated_delta_net.h"

#include <algorithm>
#include <numeric>

namespace strata::models {
namespace {

std::vector<int64_t> qkv_sections(const GatedDeltaSpec& spec) {
  return {spec.key_heads * spec.key_size, spec.key_heads * spec.key_size, spec.value_heads * spec.value_size};
}

// Of Qwen3-Next's two modules, whose outputs are [q | k | v | z] and [b | a] for each key head in turn.
std::vector<Linear::Rows> interleaved_rows(const GatedDeltaSpec& spec, Range heads) {
  const int64_t ratio = spec.value_heads / spec.key_heads, values = ratio * spec.value_size;
  const std::vector<std::vector<int64_t>> modules = {{spec.key_size, spec.key_size, values, values},
                                                     {ratio, ratio}};
  std::vector<Linear::Rows> rows;
  for (size_t module = 0; module < modules.size(); ++module) {
    const int64_t per_head = std::reduce(modules[module].begin(), modules[module].end());
    for (int64_t before = 0; const int64_t size : modules[module]) {
      for (int64_t head = heads.first; head < heads.end(); ++head)
        rows.push_back({module, spec.key_heads * per_head, {head * per_head + before, size}});
      before += size;
    }
  }
  return rows;
}

Linear delta_projection(const GatedDeltaSpec& spec, const BlockParts& parts) {
  if (spec.in.names.size() == 2) {
    return Linear::of_rows(spec.in, parts.model.width,
                           interleaved_rows(spec, parts.layout.share().of(spec.key_heads)), parts.groups,
                           parts.layout);
  }
  const std::vector<std::vector<int64_t>> modules = {
      qkv_sections(spec), {spec.value_heads * spec.value_size}, {spec.value_heads}, {spec.value_heads}};
  std::vector<Linear::Rows> rows;
  for (size_t module = 0; module < modules.size(); ++module)
    Linear::add_sections(module, modules[module], parts.layout.share(), rows);
  return Linear::of_rows(spec.in, parts.model.width, rows, parts.groups, parts.layout);
}

// Near the logarithms of uniform rates from 0 to 16, which `transformers` starts from.
constexpr Initializer kLogRates = {.mean = 1.8F, .deviation = 0.7F};

}  // namespace

GatedDeltaNet::GatedDeltaNet(const GatedDeltaSpec& spec, const BlockParts& parts)
    : shape_{spec.key_heads / parts.layout.share().degree, spec.value_heads / parts.layout.share().degree,
             spec.key_size, spec.value_size},
      heads_(parts.layout.share().of(spec.value_heads)),
      k_width_(shape_.key_heads * spec.key_size),
      v_width_(shape_.value_heads * spec.value_size),
      in_(delta_projection(spec, parts)),
      convolution_(spec.convolution, qkv_sections(spec), /*silu=*/true, parts.groups, parts.layout.share()),
      a_log_(parts.groups.declare(kNorms, {Piece::whole({.name = spec.a_log,
                                                         .shape = {spec.value_heads},
                                                         .initializer = kLogRates,
                                                         .is_stored_in_fp32 = true})})),
      dt_bias_(parts.groups.declare(kNorms, {Piece::whole({spec.dt_bias, {spec.value_heads}, {.mean = 1}})})),
      norm_(spec.norm, spec.value_size, parts.groups, /*is_stored_in_fp32=*/true),
      out_(Linear::split_by_inputs(spec.out, spec.value_heads * spec.value_size, parts.model.width,
                                   parts.groups, parts.layout)),
      projected_(parts.layout.declare(Region::kept, in_.outputs())),
      d_projected_(parts.layout.declare(Region::pending, in_.outputs())),
      convolved_(parts.layout.declare(Region::cheap, convolution_.channels())),
      d_convolved_(parts.layout.declare(Region::workspace, convolution_.channels())),
      mixed_(parts.layout.declare(Region::kept, v_width_)),
      normed_(parts.layout.declare(Region::cheap, v_width_)),
      gated_(parts.layout.declare(Region::cheap, v_width_)),
      d_mixed_(parts.layout.declare(Region::workspace, v_width_)) {
  Model& model = parts.model;
  model.evenly_split.emplace("key heads of linear attention", spec.key_heads);
  // Stored states and a row of values, for each head: see docs/cuda.md.
  const int64_t head_bytes = 8 * std::max(spec.key_size, spec.value_size) + 4 * spec.value_size + 32;
  model.scratch_bytes_per_token = std::max(model.scratch_bytes_per_token, shape_.value_heads * head_bytes);
}

GatedDeltaNet::Sections GatedDeltaNet::sections(Tensor projected, Tensor convolved) const {
  const int64_t qkv = convolution_.channels(), heads = shape_.value_heads;
  return {.qkv = projected.slice_columns(0, qkv),
          .z = projected.slice_columns(qkv, v_width_),
          .b = projected.slice_columns(qkv + v_width_, heads),
          .a = projected.slice_columns(qkv + v_width_ + heads, heads),
          .q = convolved.slice_columns(0, k_width_),
          .k = convolved.slice_columns(k_width_, k_width_),
          .v = convolved.slice_columns(2 * k_width_, v_width_)};
}

ops::DeltaInputs GatedDeltaNet::rule_inputs(const UnitContext& context) const {
  const Sections x = sections(context[projected_], context[convolved_]);
  return {x.q,
          x.k,
          x.v,
          x.a,
          x.b,
          context.weight(a_log_).slice_columns(heads_),
          context.weight(dt_bias_).slice_columns(heads_)};
}

// The cache holds the convolution's history, and then the state.
void GatedDeltaNet::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  in_.forward(context, x, context[projected_]);
  convolution_.forward(context, context[projected_].slice_columns(0, convolution_.channels()),
                       context[convolved_]);
  Tensor state;
  if (context.cache != nullptr) {
    state = Tensor::matrix(context.cache + convolution_.cache_bytes(context.shape.dtype), DType::f32,
                           shape_.value_heads * shape_.key_size, shape_.value_size);
    if (context.cached_tokens == 0) context.launch(ops::Zero{state});
  }
  context.launch(
      ops::GatedDelta{shape_, context.batch.documents, rule_inputs(context), context[mixed_], state});
  norm_and_gate(context);
  out_.forward(context, context[gated_], y, residual);
}

void GatedDeltaNet::restore_cheap(const UnitContext& context) const {
  convolution_.forward(context, context[projected_].slice_columns(0, convolution_.channels()),
                       context[convolved_]);
  norm_and_gate(context);
}

void GatedDeltaNet::norm_and_gate(const UnitContext& context) const {
  const Tensor z = sections(context[projected_], context[convolved_]).z;
  context.launch(norm_.forward_op(context, context[mixed_], context[normed_]));
  context.launch(ops::Activation{ops::ActivationKind::silu, z, context[gated_], context[normed_]});
}

void GatedDeltaNet::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Sections x = sections(context[projected_], context[convolved_]),
                 d = sections(context[d_projected_], context[d_convolved_]);
  const Tensor d_mixed = context[d_mixed_];
  const auto own_gradient = [&](const ParameterView& view) {
    const Tensor all = context.started_gradient(view);
    return all.empty() ? all : all.slice_columns(heads_);
  };
  out_.backward_input(context, dy, d_mixed);
  context.launch(
      ops::ActivationBackward{ops::ActivationKind::silu, x.z, d_mixed, d.z, context[normed_], d_mixed});
  context.launch(norm_.backward_op(context, context[mixed_], d_mixed));
  context.launch(ops::GatedDeltaBackward{shape_, context.batch.documents, rule_inputs(context), d_mixed, d.q,
                                         d.k, d.v, d.a, d.b, own_gradient(a_log_), own_gradient(dt_bias_),
                                         /*accumulate=*/true});
  convolution_.backward(context, x.qkv, context[d_convolved_], d.qkv);
  in_.backward_input(context, context[d_projected_], dx);
}

void GatedDeltaNet::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  in_.backward_weights(context, x, context[d_projected_]);
  out_.backward_weights(context, context[gated_], dy);
}

}  // namespace strata::models
