#include "models/skips.h"

#include <algorithm>

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

// The shortest run that has all columns which that block or later ones read.
Range needed_from(const SkipRoute& route, int64_t block) {
  int64_t first = route.columns, end = 0;
  for (const SkipRoute::Reader& reader : route.readers) {
    if (reader.block < block) continue;
    first = std::min(first, reader.columns.first);
    end = std::max(end, reader.columns.end());
  }
  return end > first ? Range{first, end - first} : Range{};
}

// Makes all rows of a `held` matrix available, in `buffer` if they are not there already.
void gather_rows(const UnitContext& context, ConstTensor held, Tensor buffer) {
  if (held.rows == context.batch.tokens()) return;
  const Tensor rows = tensor_parallel::own_rows(context, buffer);
  context.launch(ops::Convert{.x = held, .y = rows});
  tensor_parallel::gather(context, rows, buffer);
}

}  // namespace

ConstTensor Skip::held(const UnitContext& context) const {
  return (made_ ? ConstTensor(context[*made_]) : context.skipped).slice_columns(columns_);
}

Tensor Skip::d_held(const UnitContext& context) const {
  return (made_ ? context[*made_] : context.d_skipped).slice_columns(columns_);
}

ConstTensor Skip::to_rows(const UnitContext& context, ConstTensor part) const {
  if (context.share.degree == 1) return part;
  const Tensor partial = context[partial_], rows = tensor_parallel::held_rows(context, partial);
  tensor_parallel::spread_columns(context, part, partial);
  tensor_parallel::sum(context, partial, rows);
  return rows;
}

void Skip::write(const UnitContext& context, ConstTensor part) const {
  context.launch(ops::Convert{.x = to_rows(context, part), .y = context[made_.value()]});
}

ConstTensor Skip::fetch_gradient(const UnitContext& context) const {
  gather_rows(context, d_held(context), context[partial_]);
  return tensor_parallel::own_columns(context,
                                      tensor_parallel::whole_of(context, d_held(context), context[partial_]));
}

void Skip::fetch(const UnitContext& context) const {
  gather_rows(context, held(context), context[whole_]);
}

ConstTensor Skip::fetched(const UnitContext& context) const {
  return tensor_parallel::own_columns(context,
                                      tensor_parallel::whole_of(context, held(context), context[whole_]));
}

void Skip::add_gradient(const UnitContext& context, ConstTensor part) const {
  context.launch(ops::Add{.x = to_rows(context, part), .y = d_held(context)});
}

Skips::Skips(const std::vector<SkipRoute>& routes, int64_t block, int64_t width, ActivationLayout& layout)
    : width_(width) {
  int64_t in_columns = 0;
  for (const SkipRoute& route : routes) {
    if (route.maker > block || needed_from(route, block).empty()) continue;
    Value& value = values_.emplace_back(Value{route.kind, route.maker, needed_from(route, block),
                                              needed_from(route, block + 1), in_columns, out_columns_});
    out_columns_ += value.out.count;
    if (route.maker < block) {
      in_columns += value.in.count;
      continue;
    }
    value.in = {0, route.columns};
    value.in_at = 0;
    value.made = layout.declare(Region::workspace, route.columns, Values::held);
  }
  stream_ = layout.declare(Region::workspace, empty() ? 0 : width, Values::held);
}

Skip Skips::part_of_value(const Value& value, Range columns) {
  Skip skip;
  skip.made_ = value.made;
  skip.columns_ = {value.in_at + columns.first - value.in.first, columns.count};
  return skip;
}

std::optional<Skip> Skips::made(SkipRoute::Kind kind, ActivationLayout& layout) const {
  const auto found =
      std::ranges::find_if(values_, [&](const Value& value) { return value.made && value.kind == kind; });
  if (found == values_.end()) return {};
  Skip skip = part_of_value(*found, found->in);
  skip.partial_ = layout.declare(Region::workspace, layout.share().degree > 1 ? found->in.count : 0);
  return skip;
}

Skip Skips::read(SkipRoute::Kind kind, int64_t maker, Range columns, ActivationLayout& layout) const {
  const auto found = std::ranges::find_if(
      values_, [&](const Value& value) { return value.kind == kind && value.maker == maker; });
  STRATA_CHECK(found != values_.end());
  Skip skip = part_of_value(*found, columns);
  skip.whole_ = tensor_parallel::declare_whole(Region::cheap, columns.count, layout);
  skip.partial_ = layout.declare(Region::workspace, layout.share().degree > 1 ? columns.count : 0);
  return skip;
}

UnitContext Skips::inside(const UnitContext& context) const {
  UnitContext own = context;
  if (empty()) return own;
  const auto stream_of = [&](ConstTensor all) { return all.empty() ? all : all.slice_columns(0, width_); };
  const auto rest_of = [&](auto all) {
    return all.empty() ? all : all.slice_columns(width_, all.columns - width_);
  };
  own.input = stream_of(context.input);
  own.d_output = stream_of(context.d_output);
  own.skipped = rest_of(context.input);
  own.d_skipped = rest_of(context.d_input);
  if (!context.output.empty()) own.output = context[stream_];
  if (!context.d_input.empty()) own.d_input = context[stream_];
  return own;
}

void Skips::end_forward(const UnitContext& context) const {
  if (empty()) return;
  const UnitContext own = inside(context);
  context.launch(ops::Convert{.x = own.output, .y = context.output.slice_columns(0, width_)});
  for (const Value& value : values_) {
    if (value.out.empty()) continue;
    context.launch(ops::Convert{.x = part_of_value(value, value.out).held(own),
                                .y = context.output.slice_columns(width_ + value.out_at, value.out.count)});
  }
}

void Skips::start_backward(const UnitContext& context) const {
  const UnitContext own = inside(context);
  if (std::ranges::any_of(values_, [](const Value& value) { return !value.made && value.in != value.out; }))
    context.launch(ops::Zero{context.d_input});
  for (const Value& value : values_) {
    if (value.made && value.in != value.out) context.launch(ops::Zero{context[*value.made]});
    if (value.out.empty()) continue;
    context.launch(ops::Convert{.x = context.d_output.slice_columns(width_ + value.out_at, value.out.count),
                                .y = part_of_value(value, value.out).d_held(own)});
  }
}

void Skips::end_backward(const UnitContext& context) const {
  if (!empty())
    context.launch(ops::Convert{.x = context[stream_], .y = context.d_input.slice_columns(0, width_)});
}

}  // namespace strata::models
