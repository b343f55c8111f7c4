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
  const int64_t size = op.shape.head_size, column = head / (op.shape.heads / op.shape.kv_heads) * size;
  const T* q = op.q.as<T>() + head * size;
  std::fill_n(sums, size, 0.0F);
  float largest = -kInfinity, total = 0;
  for (int64_t key = 0; key < op.k.rows; ++key) {
    const T *k = row_of<T>(op.k, key) + column, *v = row_of<T>(op.v, key) + column;
    Vector products = zeros();
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      products = hn::MulAdd(load(q + i, n), load(k + i, n), products);
    });
    const float score = sum_of(products) * op.shape.scale;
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
      attend<T>(op, head, workers.scratch<float>() + head * op.shape.head_size);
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
