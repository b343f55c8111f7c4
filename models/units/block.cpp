#include "models/units/block.h"

#include <utility>

#include "models/layers/tensor_parallel.h"

namespace strata::models {

using tensor_parallel::declare_whole;
using tensor_parallel::own_rows;
using tensor_parallel::whole_of;

Block::Block(std::string name, const std::vector<BranchSpec>& branches, Model& model)
    : name_(std::move(name)), width_(model.width), layout_(model.share) {
  UnitGroups groups(model);
  for (const BranchSpec& spec : branches) {
    Branch& branch = branches_.emplace_back();
    if (spec.before) branch.before.emplace(*spec.before, width_, groups);
    branch.body = spec.body(model, groups, layout_);
    if (spec.after) branch.after.emplace(*spec.after, width_, groups);
  }
  for (Branch& branch : branches_) {
    branch.body_input = layout_.declare(Region::cheap, width_);
    if (branch.after) {
      branch.body_output = layout_.declare(Region::kept, width_, Values::held);
      branch.d_body_output = layout_.declare(Region::pending, width_);
    }
    if (&branch == &branches_.back()) break;
    branch.stream = layout_.declare(Region::kept, width_, Values::held);
    branch.d_stream = layout_.declare(Region::pending, width_);
  }
  partial_ = declare_whole(Region::workspace, width_, layout_);
  d_output_ = declare_whole(Region::pending, width_, layout_);
  groups_ = groups.finish();
}

UnitCost Block::cost(const BatchShape& shape) const {
  const auto bytes = [&](Region region) { return layout_.bytes(region, shape.tokens, shape.dtype); };
  UnitCost cost = {.name = name_,
                   .groups = groups_,
                   .output_bytes = layout_.share().held_tokens(shape.tokens) * width_ * size_of(shape.dtype),
                   .kept_bytes = bytes(Region::kept),
                   .cheap_bytes = bytes(Region::cheap),
                   .pending_bytes = bytes(Region::pending),
                   .workspace_bytes = bytes(Region::workspace)};
  for (const Branch& branch : branches_) {
    cost.flops_per_token += branch.body->flops_per_token(shape.sequence_length);
    cost.cache_bytes += branch.body->cache_bytes(shape);
  }
  return cost;
}

void Block::forward(const UnitContext& context) const {
  UnitContext own = context;
  for (size_t branch = 0; branch < branches_.size(); ++branch) {
    forward_branch(own, branch);
    if (own.cache != nullptr) own.cache += branches_[branch].body->cache_bytes(context.shape);
  }
}

void Block::forward_branch(const UnitContext& context, size_t branch) const {
  const Branch& own = branches_[branch];
  const ConstTensor residual = stream_before(context, branch), x = context[own.body_input];
  const Tensor y = branch + 1 < branches_.size() ? context[own.stream] : context.output;  // may be empty
  restore_body_input(context, branch);
  if (!own.after && (context.share.degree == 1 || y.empty()))
    return own.body->forward(context, x, residual, y);

  // The residual is larger than the ranks' partial results, so it joins them last, and is rounded only once.
  const Tensor result = own.after ? context[own.body_output] : y;
  const Tensor partial = whole_of(context, result, context[partial_]);
  own.body->forward(context, x, {}, partial);
  tensor_parallel::sum(context, partial, result);
  if (y.empty()) return;
  if (own.after) context.launch(own.after->forward_op(context, result, y));
  context.launch(ops::Add{.x = residual, .y = y});
}

void Block::restore_cheap(const UnitContext& context) const {
  for (size_t branch = 0; branch < branches_.size(); ++branch) {
    restore_body_input(context, branch);
    branches_[branch].body->restore_cheap(context);
  }
}

// Without a norm it is a copy, since backward_weights sees nothing that is kept.
void Block::restore_body_input(const UnitContext& context, size_t branch) const {
  const Branch& own = branches_[branch];
  const Tensor whole = context[own.body_input], held = tensor_parallel::held_rows(context, whole);
  if (own.before) return own.before->forward(context, stream_before(context, branch), whole);
  context.launch(ops::Convert{.x = stream_before(context, branch), .y = held});
  tensor_parallel::gather(context, held, whole);
}

void Block::backward_input(const UnitContext& context) const {
  if (context.share.splits_sequence) tensor_parallel::gather(context, context.d_output, context[d_output_]);
  for (size_t branch = branches_.size(); branch-- > 0;) backward_branch(context, branch);
}

// Each rank takes the norms' gradients over its own rows.
void Block::backward_branch(const UnitContext& context, size_t branch) const {
  const Branch& own = branches_[branch];
  const ConstTensor d_residual = d_stream_after(context, branch);
  if (own.after) {
    const Tensor whole = context[own.d_body_output], rows = own_rows(context, whole);
    context.launch(ops::Convert{.x = own_rows(context, d_residual), .y = rows});
    context.launch(own.after->backward_op(context, own_rows(context, context[own.body_output]), rows));
    tensor_parallel::gather(context, rows, whole);
  }
  const Tensor dx = branch > 0 ? context[branches_[branch - 1].d_stream] : context.d_input;
  const Tensor partial = whole_of(context, dx, context[partial_]);
  own.body->backward_input(context, own.after ? context[own.d_body_output] : d_residual, partial);
  if (own.before)
    return own.before->backward(context, stream_before(context, branch), partial, dx, d_residual);

  const Tensor rows = own_rows(context, dx);
  tensor_parallel::sum(context, partial, rows);
  context.launch(ops::Add{.x = own_rows(context, d_residual), .y = rows});
  tensor_parallel::gather(context, rows, dx);
}

void Block::backward_weights(const UnitContext& context) const {
  for (size_t branch = 0; branch < branches_.size(); ++branch) {
    const Branch& own = branches_[branch];
    own.body->backward_weights(context, context[own.body_input],
                               own.after ? context[own.d_body_output] : d_stream_after(context, branch));
  }
}

ConstTensor Block::stream_before(const UnitContext& context, size_t branch) const {
  return branch > 0 ? context[branches_[branch - 1].stream] : context.input;
}

ConstTensor Block::d_stream_after(const UnitContext& context, size_t branch) const {
  return branch + 1 < branches_.size() ? context[branches_[branch].d_stream]
                                       : whole_of(context, context.d_output, context[d_output_]);
}

}  // namespace strata::models
