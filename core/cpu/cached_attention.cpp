// One query's attention: a task for each head, which passes over the keys once and keeps a running softmax.

#include <cmath>

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/cached_attention.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// sums: [head_size], the values so far, each times exp(its score - the largest).
template <typename T>
void attend(const ops::CachedAttention& op, int64_t head, float* sums) {
  const ops::AttentionShape& shape = op.shape;
  const int64_t size = shape.value_size, kv_head = head / (shape.heads / shape.kv_heads);
  const T* q = op.q.as<T>() + head * shape.head_size;
  std::fill_n(sums, size, 0.0F);
  float largest = shape.has_sinks ? sum_of(load(op.sinks.as<T>() + head, 1)) : -kInfinity;
  float total = shape.has_sinks ? 1 : 0;
  for (int64_t key = 0; key < op.k.rows; ++key) {
    const T *k = row_of<T>(op.k, key) + kv_head * shape.head_size, *v = row_of<T>(op.v, key) + kv_head * size;
    Vector products = zeros();
    for_each_vector(shape.head_size, [&](int64_t i, int64_t n) STRATA_INLINE {
      products = hn::MulAdd(load(q + i, n), load(k + i, n), products);
    });
    float score = sum_of(products) * shape.scale;
    if (shape.cap > 0) score = shape.cap * std::tanh(score / shape.cap);
    const float fade = score > largest ? std::exp(largest - score) : 1;
    largest = std::max(largest, score);
    const float weight = std::exp(score - largest);
    total = total * fade + weight;
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      store(hn::MulAdd(load(v + i, n), broadcast(weight), load(sums + i, n) * broadcast(fade)), sums + i, n);
    });
  }
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
    store(load(sums + i, n) / broadcast(total), op.y.as<T>() + head * size + i, n);
  });
}

void cached_attention(const ops::CachedAttention& op, const Workers& workers) {
  with_type(op.y.dtype, [&]<typename T>(T) {
    workers.for_each_task(op.shape.heads, [&](int64_t head, int) {
      attend<T>(op, head, workers.scratch<float>() + head * op.shape.value_size);
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(CachedAttention, cached_attention);

int64_t scratch_bytes(const ops::CachedAttention& op, int /*threads*/) {
  return op.y.columns * size_of(DType::f32);
}

}  // namespace strata::cpu
#endif
