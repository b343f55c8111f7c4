#include "models/units/block.h"

#include <utility>

#include "models/layers/overlap.h"
#include "models/layers/tensor_parallel.h"

namespace strata::models {

using tensor_parallel::declare_whole;
using tensor_parallel::own_rows;
using tensor_parallel::whole_of;

Block::Block(int64_t number, const std::vector<SkipRoute>& routes, Model& model)
    : name_(model.architecture->blocks[number].name),
      width_(model.width),
      layout_(model.share),
      skips_(routes, number, width_, layout_) {
  UnitGroups groups(model);
  for (Branch& branch : lower_block(number, {model, groups, layout_, skips_}))
    branches_.push_back({std::move(branch)});
  // Its gradient is always zero and it is not decayed, so it is saved as a weight is, and never changes.
  if (const std::string& scale = model.architecture->blocks[number].output_scale; !scale.empty())
    output_scale_ = groups.declare(kNorms, {Piece::whole({scale, {1}, {.mean = 1}})});
  for (PlacedBranch& branch : branches_) {
    const std::optional<Sublayer::Experts> experts = branch.body->experts();
    branch.body_input = experts ? experts->input : layout_.declare(Region::cheap, width_);
    if (experts) {
      with_experts_ = &branch - branches_.data();
      pieces_ = experts->pieces;
    }
    if (branch.after) branch.body_output = layout_.declare(Region::kept, width_, Values::held);
    if (branch.changes_result()) branch.d_body_output = layout_.declare(Region::pending, width_);
    if (&branch == &branches_.back()) break;
    branch.stream = layout_.declare(Region::kept, width_, Values::held);
    branch.d_stream = layout_.declare(Region::pending, width_);
  }
  partial_ = declare_whole(Region::workspace, width_, layout_);
  const bool copies =
      (model.share.splits_sequence && model.share.degree > 1) || !skips_.empty() || output_scale_.rows > 0;
  d_output_ = layout_.declare(Region::pending, copies ? width_ : 0);
  groups_ = groups.finish();
}

UnitCost Block::cost(const BatchShape& shape) const {
  const auto bytes = [&](Region region) {
    return shape.fp8_products ? layout_.bytes_with_fp8(region, shape.tokens, shape.dtype)
                              : layout_.bytes(region, shape.tokens, shape.dtype);
  };
  UnitCost cost = {.name = name_,
                   .groups = groups_,
                   .output_bytes = layout_.share().held_tokens(shape.tokens) * skips_.output_columns() *
                                   size_of(shape.dtype),
                   .kept_bytes = bytes(Region::kept),
                   .cheap_bytes = bytes(Region::cheap),
                   .pending_bytes = bytes(Region::pending),
                   .workspace_bytes = bytes(Region::workspace),
                   .output_columns = skips_.output_columns(),
                   .pieces = pieces_};
  for (const PlacedBranch& branch : branches_) {
    cost.flops_per_token += branch.body->flops_per_token(shape.sequence_length);
    cost.cache_bytes += branch.body->cache_bytes(shape);
    if (const auto experts = branch.body->experts()) {
      cost.routes = true;
      cost.frozen_flops_per_token = experts->frozen_flops_per_token;
    }
  }
  return cost;
}

void Block::forward(const UnitContext& context) const {
  UnitContext own = skips_.inside(context);
  for (size_t branch = 0; branch < branches_.size(); ++branch) {
    if (runs(branch, context)) forward_branch(own, branch);
    if (own.cache != nullptr) own.cache += branches_[branch].body->cache_bytes(context.shape);
  }
  if (context.output.empty() || context.piece + 1 < pieces_) return;
  if (output_scale_.rows > 0)
    context.launch(ops::Scale{.y = own.output, .stored_factor = context.weight(output_scale_)});
  skips_.end_forward(context);
}

void Block::forward_branch(UnitContext& context, size_t branch) const {
  const PlacedBranch& own = branches_[branch];
  const ConstTensor residual = stream_before(context, branch), x = context[own.body_input];
  const Tensor y = branch + 1 < branches_.size() ? context[own.stream] : context.output;  // may be empty
  const Tensor result = own.after ? context[own.body_output] : y;
  const Tensor partial = whole_of(context, result, context[partial_]);
  if (const auto body =
          overlap::cuts_forward(context) ? own.body->as_products(context, x, partial) : std::nullopt) {
    const Tensor held = own_rows(context, context[partial_]);
    normalise(context, branch, held);
    overlap::gather_and_raise(context, held, context[own.body_input], *body);
    if (!result.empty()) overlap::multiply_and_sum(context, body->down, result);
  } else {
    if (does_start_of(branch, context)) start_branch(context, branch);
    if (!own.after && ((context.share.degree == 1 && own.scale == 1) || y.empty()))
      return own.body->forward(context, x, residual, y);
    own.body->forward(context, x, {}, partial);
    if (!does_end_of(branch, context)) return;
    tensor_parallel::sum(context, partial, result);
  }
  if (y.empty()) return;

  // The residual is larger than the ranks' partial results, so it joins them last, and is rounded only once.
  if (own.after) context.launch(own.after->forward_op(context, result, y));
  if (own.scale != 1) context.launch(ops::Scale{own.scale, y});
  context.launch(ops::Add{.x = residual, .y = y});
}

void Block::restore_cheap(const UnitContext& context) const {
  const UnitContext own = skips_.inside(context);
  for (size_t branch = 0; branch < branches_.size(); ++branch) {
    restore_body_input(own, branch);
    branches_[branch].body->restore_cheap(own);
  }
}

void Block::restore_body_input(const UnitContext& context, size_t branch) const {
  const Tensor whole = context[branches_[branch].body_input],
               held = tensor_parallel::held_rows(context, whole);
  normalise(context, branch, held);
  tensor_parallel::gather(context, held, whole);
}

// A norm can find the maxima of a product's input only if it writes all of its rows.
void Block::start_branch(UnitContext& context, size_t branch) const {
  const PlacedBranch& own = branches_[branch];
  const ConstTensor x = stream_before(context, branch);
  const Tensor y = context[own.body_input];
  if (!context.shape.fp8_products || !own.before || x.rows < y.rows)
    return restore_body_input(context, branch);
  maxima_.launch(context, own.before->forward_op(context, x, y), y);
}

// Without a norm it is a copy, since backward_weights sees nothing that is kept.
void Block::normalise(const UnitContext& context, size_t branch, Tensor held) const {
  const PlacedBranch& own = branches_[branch];
  const ConstTensor x = stream_before(context, branch);
  if (own.before) return context.launch(own.before->forward_op(context, x, held));
  context.launch(ops::Convert{.x = x, .y = held});
}

void Block::backward_input(const UnitContext& context) const {
  if (context.side != nullptr) context.side->mark_next(SideStream::kMostMarks);
  UnitContext own = skips_.inside(context);
  if (context.piece + 1 == pieces_) start_backward(context);
  for (size_t branch = branches_.size(); branch-- > 0;) {
    if (runs(branch, context)) backward_branch(own, branch);
  }
  if (context.piece == 0) skips_.end_backward(context);
}

// The calls for all pieces share the norms' gradients, and all but the first add to them.
void Block::start_backward(const UnitContext& context) const {
  for (const BoundGroup& bound : context.groups) {
    const GroupSpec& spec = bound.group->spec();
    if (pieces_ > 1 && spec.falls_out_of_input && !spec.holds_experts() && !spec.frozen && !bound.accumulate)
      context.launch(ops::Zero{bound.gradients});
  }
  skips_.start_backward(context);
  take_d_output(skips_.inside(context));
}

void Block::take_d_output(const UnitContext& context) const {
  if (d_output_.columns == 0) return;
  const Tensor whole = context[d_output_], held = tensor_parallel::held_rows(context, whole);
  if (skips_.empty() && output_scale_.rows == 0)
    return tensor_parallel::gather(context, context.d_output, whole);
  context.launch(ops::Convert{.x = context.d_output, .y = held});
  if (output_scale_.rows > 0) {
    context.launch(ops::Scale{.y = held, .stored_factor = context.weight(output_scale_)});
    if (!output_scale_.frozen()) context.launch(ops::Zero{context.gradient(output_scale_)});
  }
  tensor_parallel::gather(context, held, whole);
}

// Each rank takes the norms' gradients over its own rows.
void Block::backward_branch(UnitContext& context, size_t branch) const {
  const PlacedBranch& own = branches_[branch];
  const ConstTensor d_residual = d_stream_after(context, branch);
  if (own.changes_result() && does_end_of(branch, context)) {
    const Tensor whole = context[own.d_body_output], rows = own.after ? own_rows(context, whole) : whole;
    context.launch(ops::Convert{.x = own.after ? own_rows(context, d_residual) : d_residual, .y = rows});
    if (own.scale != 1) context.launch(ops::Scale{own.scale, rows});
    if (own.after)
      context.launch(own.after->backward_op(context, own_rows(context, context[own.body_output]), rows));
    tensor_parallel::gather(context, rows, whole);
  }
  const Tensor dx = branch > 0 ? context[branches_[branch - 1].d_stream] : context.d_input;
  const Tensor partial = whole_of(context, dx, context[partial_]);
  own.body->backward_input(context, own.changes_result() ? context[own.d_body_output] : d_residual, partial);
  if (!does_start_of(branch, context)) return;
  if (own.before && context.shape.fp8_products && context.share.degree == 1 && branch > 0) {
    return maxima_.launch(
        context, own.before->backward_op(context, stream_before(context, branch), dx, d_residual), dx);
  }
  if (own.before)
    return own.before->backward(context, stream_before(context, branch), partial, dx, d_residual);

  const Tensor rows = own_rows(context, dx);
  tensor_parallel::sum(context, partial, rows);
  context.launch(ops::Add{.x = own_rows(context, d_residual), .y = rows});
  tensor_parallel::gather(context, rows, dx);
}

void Block::backward_weights(const UnitContext& context) const {
  const auto take_gradients = [this](const UnitContext& into) {
    for (size_t branch = 0; branch < branches_.size(); ++branch) {
      const PlacedBranch& own = branches_[branch];
      own.body->backward_weights(
          into, into[own.body_input],
          own.changes_result() ? into[own.d_body_output] : d_stream_after(into, branch));
    }
  };
  if (context.side == nullptr) return take_gradients(context);
  overlap::spread_over_marks(context, take_gradients);
}

ConstTensor Block::stream_before(const UnitContext& context, size_t branch) const {
  return branch > 0 ? context[branches_[branch - 1].stream] : context.input;
}

ConstTensor Block::d_stream_after(const UnitContext& context, size_t branch) const {
  if (branch + 1 < branches_.size()) return context[branches_[branch].d_stream];
  return d_output_.columns > 0 ? context[d_output_] : context.d_output;
}

}  // namespace strata::models
