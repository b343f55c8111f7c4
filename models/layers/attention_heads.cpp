#include "models/layers/attention_heads.h"

#include <algorithm>

namespace strata::models {
namespace {

int64_t cache_rows(const ops::AttentionShape& heads, const BatchShape& shape) {
  return heads.window > 0 ? std::min(heads.window, shape.sequence_length) : shape.sequence_length;
}

}  // namespace

void add_attention_heads(const ops::AttentionShape& heads, Model& model) {
  if (std::ranges::count(model.attention_shapes, heads) == 0) model.attention_shapes.push_back(heads);
  // Two fp32 copies of the queries.
  model.scratch_bytes_per_token =
      std::max(model.scratch_bytes_per_token, 2 * heads.heads * heads.head_size * size_of(DType::f32));
}

double attention_flops_per_token(const ops::AttentionShape& heads, int64_t sequence_length) {
  const auto length = static_cast<double>(sequence_length);
  const double window = heads.window > 0 ? std::min(static_cast<double>(heads.window), length) : length;
  const double mean_keys = window * (1 - window / (2 * length));
  return 2 * mean_keys * static_cast<double>(heads.heads * (heads.head_size + heads.value_size));
}

int64_t key_cache_bytes(const ops::AttentionShape& heads, const BatchShape& shape) {
  return cache_rows(heads, shape) * heads.kv_heads * (heads.head_size + heads.value_size) *
         size_of(shape.dtype);
}

// The cache is a ring of [cache_rows, k + v]: attention does not depend on the order of its keys.
void use_key_cache(const UnitContext& context, const ops::Attention& attention) {
  const ConstTensor k = attention.k, v = attention.v;
  const int64_t rows = cache_rows(attention.shape, context.shape),
                all = context.cached_tokens + context.batch.real_tokens;
  const Tensor cache =
      Tensor::matrix(context.cache, context.shape.dtype, std::min(rows, all), k.columns + v.columns);
  const Tensor keys = cache.slice_columns(0, k.columns), values = cache.slice_columns(k.columns, v.columns);
  for (int64_t token = std::max(context.cached_tokens, all - rows); token < all;) {
    const int64_t from = token - context.cached_tokens, to = token % rows,
                  count = std::min(all - token, rows - to);
    context.launch(ops::Convert{.x = k.slice_rows(from, count), .y = keys.slice_rows(to, count)});
    context.launch(ops::Convert{.x = v.slice_rows(from, count), .y = values.slice_rows(to, count)});
    token += count;
  }
  if (context.cached_tokens == 0) return;
  context.launch(ops::CachedAttention{attention.shape, attention.q.slice_rows(0, 1), keys, values,
                                      attention.y.slice_rows(0, 1), attention.sinks});
}

}  // namespace strata::models
