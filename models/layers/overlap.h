#pragma once

// Cuts a block's products into pieces that run on the side stream, beside its tensor-parallel collectives.
// Only the rows or columns of a result are cut, never a sum.

#include <functional>

#include "models/layers/sublayer.h"

namespace strata::models::overlap {

// Whether a forward pass has enough tokens for the next two to gain more than their extra launches cost.
bool cuts_forward(const UnitContext& context);

// Gathers the first product's input from each rank's `held`, which lies outside it, and runs the product and
// its activation. The rank's own rows go first, beside the gather.
void gather_and_raise(const UnitContext& context, ConstTensor held, Tensor whole, const TwoProducts& body);

// `held` receives its rows of the sum of each rank's product, whose `y` is only room to work in. Each piece
// of the columns is summed while the next is multiplied.
void multiply_and_sum(const UnitContext& context, const ops::Linear& product, Tensor held);

// Queues the kernels of `weight_gradients` in equal pieces, one for each mark of the side stream.
void spread_over_marks(const UnitContext& context,
                       const std::function<void(const UnitContext&)>& weight_gradients);

}  // namespace strata::models::overlap
