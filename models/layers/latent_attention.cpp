#include "models/layers/latent_attention.h"

#include "core/error.h"
#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

int64_t rotated_size(const LatentAttentionSpec& spec) {
  return 2 * std::ssize(spec.rope.frequencies);
}

ops::AttentionShape own_latent_heads(const LatentAttentionSpec& spec, const TensorShare& share) {
  STRATA_CHECK(spec.heads % share.degree == 0);
  return {.heads = spec.heads / share.degree,
          .kv_heads = spec.heads / share.degree,
          .head_size = rotated_size(spec) + spec.plain_size,
          .scale = static_cast<float>(spec.scale),
          .value_size = spec.value_size};
}

// Of the first module of a Linear.
std::vector<Linear::Rows> query_rows(const LatentAttentionSpec& spec, const TensorShare& share) {
  const int64_t size = spec.plain_size + rotated_size(spec);
  std::vector<Linear::Rows> rows;
  for (int64_t head = share.of(spec.heads).first; head < share.of(spec.heads).end(); ++head) {
    rows.push_back({0, spec.heads * size, {head * size + spec.plain_size, rotated_size(spec)}});
    rows.push_back({0, spec.heads * size, {head * size, spec.plain_size}});
  }
  return rows;
}

Linear latent_projection(const LatentAttentionSpec& spec, const BlockParts& parts) {
  const TensorShare& share = parts.layout.share();
  std::vector<Linear::Rows> rows;
  if (spec.query_rank == 0) rows = query_rows(spec, share);
  if (spec.query_rank > 0) Linear::add_sections(0, {spec.query_rank}, share, rows);
  Linear::add_sections(1, {spec.key_rank + rotated_size(spec)}, share, rows);
  return Linear::of_rows(spec.in, parts.model.width, rows, parts.groups, parts.layout);
}

// Where the keys' latent vector starts among the latents. One rank takes them from the projection itself, in
// which queries may precede them.
int64_t start_of_keys(const LatentAttentionSpec& spec, const TensorShare& share) {
  const bool follows_queries = spec.query_rank == 0 && share.degree == 1;
  return follows_queries ? spec.heads * (spec.plain_size + rotated_size(spec)) : spec.query_rank;
}

// A contiguous [T, heads * size] as [T * heads, size], cut to those columns.
Tensor of_each_head(Tensor all, int64_t heads, Range columns) {
  return Tensor::matrix(all.data, all.dtype, all.rows * heads, all.columns / heads).slice_columns(columns);
}

}  // namespace

LatentAttention::Expansion::Expansion(const NormSpec& norm_spec, Range of_latents, Linear product,
                                      const BlockParts& parts)
    : columns(of_latents),
      norm(norm_spec, columns.count, parts.groups),
      up(std::move(product)),
      normed(parts.layout.declare(Region::cheap, columns.count)),
      d_normed(parts.layout.declare(Region::workspace, columns.count)),
      raised(parts.layout.declare(Region::kept, up.outputs())),
      d_raised(parts.layout.declare(Region::pending, up.outputs())) {
  parts.model.evenly_split.emplace("channels of a latent vector", columns.count);
}

void LatentAttention::Expansion::normalise(const UnitContext& context, ConstTensor latents) const {
  context.launch(norm.forward_op(context, latents.slice_columns(columns), context[normed]));
}

// A norm's backward pass is linear, so each tensor-parallel rank takes its heads' part through it.
void LatentAttention::Expansion::backward_input(const UnitContext& context, ConstTensor latents,
                                                Tensor d_latents) const {
  up.backward_input(context, context[d_raised], context[d_normed]);
  ops::NormBackward op = norm.backward_op(context, latents.slice_columns(columns), context[d_normed]);
  op.dx = d_latents.slice_columns(columns);
  context.launch(op);
}

LatentAttention::LatentAttention(const LatentAttentionSpec& spec, const BlockParts& parts)
    : shape_(own_latent_heads(spec, parts.layout.share())),
      rotated_(rotated_size(spec)),
      plain_(spec.plain_size),
      query_rope_(spec.rope, shape_.head_size, parts.model),
      key_rope_(spec.rope, rotated_, parts.model),
      pairs_neighbours_(spec.rope_pairs_neighbours),
      in_(latent_projection(spec, parts)),
      keys_(spec.key_norm, {start_of_keys(spec, parts.layout.share()), spec.key_rank},
            Linear::split_by_outputs(spec.key_up, spec.key_rank, {spec.heads * (plain_ + spec.value_size)},
                                     parts.groups, parts.layout),
            parts),
      out_(Linear::split_by_inputs(spec.out, spec.heads * spec.value_size, parts.model.width, parts.groups,
                                   parts.layout)),
      projected_(parts.layout.declare(Region::kept, in_.outputs())),
      d_projected_(parts.layout.declare(Region::pending, in_.outputs())),
      latents_(projected_),
      d_latents_(d_projected_),
      k_(parts.layout.declare(Region::cheap, shape_.heads * shape_.head_size)),
      dk_(parts.layout.declare(Region::workspace, k_.columns)),
      v_(parts.layout.declare(Region::cheap, shape_.heads * shape_.value_size)),
      dv_(parts.layout.declare(Region::workspace, v_.columns)),
      mixed_(parts.layout.declare(Region::cheap, v_.columns)),
      d_mixed_(parts.layout.declare(Region::workspace, v_.columns)),
      log_sum_exp_(parts.layout.declare(Region::cheap, shape_.heads, Values::fp32)) {
  auto& [model, groups, layout, skips] = parts;
  const TensorShare& share = layout.share();
  add_attention_heads(shape_, model);
  model.evenly_split.emplace("attention heads", spec.heads);
  model.evenly_split.emplace("rotated channels of a key", rotated_);
  if (spec.query_rank > 0) {
    queries_.emplace(spec.query_norm, Range{0, spec.query_rank},
                     Linear::of_rows(spec.query_up, spec.query_rank, query_rows(spec, share), groups, layout),
                     parts);
  }
  if (share.degree == 1) return;
  const Range own_keys = share.of(spec.key_rank + rotated_), own_queries = share.of(spec.query_rank);
  latents_ = layout.declare(Region::kept, keys_.columns.end() + rotated_);
  d_latents_ = layout.declare(Region::workspace, latents_.columns);
  parts_.push_back({{in_.outputs() - own_keys.count, own_keys.count}, own_keys.from(-spec.query_rank)});
  if (queries_) parts_.push_back({{0, own_queries.count}, own_queries});
}

double LatentAttention::flops_per_token(int64_t sequence_length) const {
  return in_.flops_per_token() + (queries_ ? queries_->up.flops_per_token() : 0) +
         keys_.up.flops_per_token() + attention_flops_per_token(shape_, sequence_length) +
         out_.flops_per_token();
}

Tensor LatentAttention::queries(const UnitContext& context) const {
  return context[queries_ ? queries_->raised : projected_].slice_columns(0, k_.columns);
}

void LatentAttention::rotate(const UnitContext& context, Tensor q, Tensor shared, bool backward) const {
  for (ops::Rope op : {query_rope_.op(context, q, backward), key_rope_.op(context, shared, backward)}) {
    op.adjacent = pairs_neighbours_;
    context.launch(op);
  }
}

ops::Attention LatentAttention::attention_op(const UnitContext& context) const {
  return {shape_,      context.batch.documents, queries(context),     context[k_],
          context[v_], context[mixed_],         context[log_sum_exp_]};
}

void LatentAttention::forward(const UnitContext& context, ConstTensor x, ConstTensor residual,
                              Tensor y) const {
  const Tensor projected = context[projected_], latents = context[latents_];
  in_.forward(context, x, projected);
  if (!parts_.empty()) {
    context.launch(ops::Zero{latents});
    for (const auto& [from, to] : parts_)
      context.launch(ops::Convert{.x = projected.slice_columns(from), .y = latents.slice_columns(to)});
    tensor_parallel::sum(context, latents, latents);
  }
  for (const Expansion* each : {queries_ ? &*queries_ : nullptr, &keys_}) {
    if (each == nullptr) continue;
    each->normalise(context, latents);
    each->up.forward(context, context[each->normed], context[each->raised]);
  }
  rotate(context, queries(context), shared_key(latents), /*backward=*/false);
  attend(context);
  if (context.cache != nullptr) use_key_cache(context, attention_op(context));
  out_.forward(context, context[mixed_], y, residual);
}

void LatentAttention::restore_cheap(const UnitContext& context) const {
  if (queries_) queries_->normalise(context, context[latents_]);
  keys_.normalise(context, context[latents_]);
  attend(context);
}

void LatentAttention::attend(const UnitContext& context) const {
  const int64_t heads = shape_.heads, values = shape_.value_size;
  const Tensor raised = context[keys_.raised];
  context.launch(ops::RepeatHeads{shared_key(context[latents_]), context[k_], shape_.head_size});
  context.launch(ops::Convert{.x = of_each_head(raised, heads, {0, plain_}),
                              .y = of_each_head(context[k_], heads, {rotated_, plain_})});
  context.launch(ops::Convert{.x = of_each_head(raised, heads, {plain_, values}),
                              .y = of_each_head(context[v_], heads, {0, values})});
  context.launch(attention_op(context));
}

void LatentAttention::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const int64_t heads = shape_.heads, values = shape_.value_size;
  const Tensor d_projected = context[d_projected_], d_latents = context[d_latents_],
               d_raised = context[keys_.d_raised];
  const Tensor dq = context[queries_ ? queries_->d_raised : d_projected_].slice_columns(0, k_.columns);
  out_.backward_input(context, dy, context[d_mixed_]);
  context.launch(ops::AttentionBackward{.shape = shape_,
                                        .documents = context.batch.documents,
                                        .q = queries(context),
                                        .k = context[k_],
                                        .v = context[v_],
                                        .y = context[mixed_],
                                        .log_sum_exp = context[log_sum_exp_],
                                        .dy = context[d_mixed_],
                                        .dq = dq,
                                        .dk = context[dk_],
                                        .dv = context[dv_]});
  context.launch(ops::RepeatHeads{shared_key(d_latents), context[dk_], shape_.head_size, /*backward=*/true});
  context.launch(ops::Convert{.x = of_each_head(context[dk_], heads, {rotated_, plain_}),
                              .y = of_each_head(d_raised, heads, {0, plain_})});
  context.launch(ops::Convert{.x = of_each_head(context[dv_], heads, {0, values}),
                              .y = of_each_head(d_raised, heads, {plain_, values})});
  rotate(context, dq, shared_key(d_latents), /*backward=*/true);
  if (queries_) queries_->backward_input(context, context[latents_], d_latents);
  keys_.backward_input(context, context[latents_], d_latents);
  if (!parts_.empty()) tensor_parallel::sum(context, d_latents, d_latents);
  for (const auto& [to, from] : parts_)
    context.launch(ops::Convert{.x = d_latents.slice_columns(from), .y = d_projected.slice_columns(to)});
  in_.backward_input(context, d_projected, dx);
}

void LatentAttention::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  in_.backward_weights(context, x, context[d_projected_]);
  if (queries_)
    queries_->up.backward_weights(context, context[queries_->normed], context[queries_->d_raised]);
  keys_.up.backward_weights(context, context[keys_.normed], context[keys_.d_raised]);
  out_.backward_weights(context, context[mixed_], dy);
}

}  // namespace strata::models
