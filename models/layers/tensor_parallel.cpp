#include "models/layers/tensor_parallel.h"

#include "core/communicator.h"

namespace strata::models::tensor_parallel {

Activation declare_whole(Region region, int64_t width, ActivationLayout& layout) {
  return layout.declare(region, layout.share().splits_sequence ? width : 0);
}

void gather(const UnitContext& context, ConstTensor held, Tensor whole) {
  if (context.tensor_group == nullptr || held.rows >= whole.rows) return;
  if (context.side != nullptr) context.side->collective_starts();
  context.tensor_group->all_gather(held, whole, *context.stream);
}

void sum(const UnitContext& context, Tensor partial, Tensor held) {
  if (context.tensor_group == nullptr) return;
  if (context.side != nullptr) context.side->collective_starts();
  if (held.rows < partial.rows) return context.tensor_group->reduce_scatter(partial, held, *context.stream);
  context.tensor_group->all_reduce(partial, Reduction::sum, *context.stream);
}

void spread_columns(const UnitContext& context, ConstTensor columns, Tensor partial) {
  context.launch(ops::Zero{partial});
  context.launch(ops::Convert{.x = columns, .y = own_columns(context, partial)});
}

}  // namespace strata::models::tensor_parallel
