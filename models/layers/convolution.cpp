#include "models/layers/convolution.h"

#include <algorithm>
#include <numeric>

namespace strata::models {
namespace {

template <typename View>
View columns_if_any(const View& all, Range columns) {
  return all.empty() ? all : all.slice_columns(columns);
}

// Moves the history up by as many rows as `x` has, and puts those at its end.
void remember(const UnitContext& context, ConstTensor x, Tensor history) {
  const int64_t added = std::min(x.rows, history.rows), older = history.rows - added;
  for (int64_t row = 0; row < older; ++row)
    context.launch(ops::Convert{.x = history.slice_rows(row + added, 1), .y = history.slice_rows(row, 1)});
  context.launch(
      ops::Convert{.x = x.slice_rows(x.rows - added, added), .y = history.slice_rows(older, added)});
}

}  // namespace

Convolution::Convolution(const ConvolutionSpec& spec, const std::vector<int64_t>& sections, bool silu,
                         UnitGroups& groups, const TensorShare& share)
    : silu_(silu) {
  const int64_t all = std::accumulate(sections.begin(), sections.end(), int64_t{0});
  weight_ =
      groups.declare(kNorms, {Piece::whole({.name = spec.name + ".weight",
                                            .shape = {all, spec.taps},
                                            .initializer = {.deviation = static_cast<float>(spec.deviation)},
                                            .file_shape = {all, 1, spec.taps}})});
  if (spec.bias) bias_ = groups.declare(kNorms, {Piece::whole({spec.name + ".bias", {all}})});
  for (int64_t before = 0; const int64_t section : share.degree == 1 ? std::vector{all} : sections) {
    runs_.push_back({{before / share.degree, section / share.degree}, share.of(section).from(-before)});
    before += section;
  }
}

int64_t Convolution::cache_bytes(DType dtype) const {
  constexpr int64_t kAlignment = 256;  // of what follows
  return round_up((weight_.columns - 1) * channels() * size_of(dtype), kAlignment);
}

void Convolution::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  const Tensor history = context.cache == nullptr
                             ? Tensor()
                             : Tensor::matrix(context.cache, x.dtype, weight_.columns - 1, channels());
  if (!history.empty() && context.cached_tokens == 0) context.launch(ops::Zero{history});
  for (const auto& [columns, own] : runs_) {
    context.launch(ops::Convolution{.documents = context.batch.documents,
                                    .x = x.slice_columns(columns),
                                    .weight = context.weight(weight_).slice_rows(own.first, own.count),
                                    .bias = columns_if_any(context.weight(bias_), own),
                                    .silu = silu_,
                                    .y = y.slice_columns(columns),
                                    .history = columns_if_any(history, columns)});
  }
  if (!history.empty()) remember(context, x.slice_rows(0, context.batch.real_tokens), history);
}

void Convolution::backward(const UnitContext& context, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Tensor dweight = context.started_gradient(weight_), dbias = context.started_gradient(bias_);
  for (const auto& [columns, own] : runs_) {
    context.launch(ops::ConvolutionBackward{
        .documents = context.batch.documents,
        .x = x.slice_columns(columns),
        .weight = context.weight(weight_).slice_rows(own.first, own.count),
        .bias = columns_if_any(context.weight(bias_), own),
        .silu = silu_,
        .dy = dy.slice_columns(columns),
        .dx = dx.slice_columns(columns),
        .dweight = dweight.empty() ? dweight : dweight.slice_rows(own.first, own.count),
        .dbias = columns_if_any(dbias, own),
        .accumulate = true});
  }
}

}  // namespace strata::models
