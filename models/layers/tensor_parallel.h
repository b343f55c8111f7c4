#pragma once

// How [T, width] matrices pass between the ranks of a tensor-parallel group.
//
// A sublayer takes the whole matrix and gives each rank a partial result; the true one is their sum. Between
// sublayers a rank *holds* either the whole matrix or, with sequence parallelism, only its own T / degree
// rows. A matrix's row count tells which it is. With one rank, nothing here moves a byte.

#include "models/unit.h"

namespace strata::models::tensor_parallel {

template <typename View>
View own_rows(const UnitContext& context, View x) {
  const Range rows = context.share.of(context.batch.tokens());
  return x.empty() || x.rows == rows.count ? x : x.slice_rows(rows.first, rows.count);
}

template <typename View>
View own_columns(const UnitContext& context, View x) {
  return x.slice_columns(context.share.of(x.columns));
}

inline Tensor held_rows(const UnitContext& context, Tensor whole) {
  return context.share.splits_sequence ? own_rows(context, whole) : whole;
}

// Where the whole of a held matrix goes: in its own place if it is whole, else in `buffer`.
template <typename View>
View whole_of(const UnitContext& context, View held, Tensor buffer) {
  return held.empty() || held.rows == context.batch.tokens() ? held : View(buffer);
}

// Declares the `buffer` above, which only sequence parallelism needs.
Activation declare_whole(Region region, int64_t width, ActivationLayout& layout);

// Fills `whole` from each rank's `held`, which may lie in it.
void gather(const UnitContext& context, ConstTensor held, Tensor whole);

// `held` receives its rows of the sum of each rank's `partial`, in which it may lie.
void sum(const UnitContext& context, Tensor partial, Tensor held);

// Makes `partial` the rank's `columns` with zeros around them, so that a sum joins all ranks' columns.
void spread_columns(const UnitContext& context, ConstTensor columns, Tensor partial);

}  // namespace strata::models::tensor_parallel
