#include <numeric>

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// Element i always joins partial sum i % 16, so every instruction set gives the same bits.
double sum_chunk(const float* x, int64_t size, bool squares) {
  constexpr int64_t kPartials = 16;
  constexpr hn::ScalableTag<double> doubles;
  constexpr int64_t kWidth = hn::MaxLanes(doubles);
  hn::Vec<decltype(doubles)> sums[kPartials / kWidth];
  for (auto& sum : sums) sum = hn::Zero(doubles);

  int64_t i = 0;
  for (; i + kPartials <= size; i += kPartials) {
    prefetch_next_page(x + i);
    STRATA_UNROLL
    for (int64_t v = 0; v < kPartials / kWidth; ++v) {
      const auto narrow = hn::LoadU(hn::Rebind<float, decltype(doubles)>(), x + i + v * kWidth);
      const auto value = hn::PromoteTo(doubles, narrow);
      sums[v] = sums[v] + (squares ? value * value : value);
    }
  }
  double partials[kPartials];
  for (int64_t v = 0; v < kPartials / kWidth; ++v) hn::StoreU(sums[v], doubles, partials + v * kWidth);
  double total = std::accumulate(partials, partials + kPartials, 0.0);
  for (; i < size; ++i) total += squares ? static_cast<double>(x[i]) * x[i] : x[i];
  return total;
}

void update(const ops::AdamW& op, int64_t first, int64_t end, float decay) {
  const ops::AdamWCoefficients c = op.coefficients;
  const float* gradient = op.gradient.as<float>() + first;
  float* master = op.master.as<float>() + first;
  float* first_moment = op.m.as<float>() + first;
  float* second_moment = op.v.as<float>() + first;
  Bf16* working = op.working.empty() ? nullptr : op.working.as<Bf16>() + first;

  for_each_vector(end - first, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(gradient + i, master + i, first_moment + i, second_moment + i);
    const Vector g = load(gradient + i, n) * broadcast(c.gradient_scale);
    Vector m = load(first_moment + i, n);
    m = m + (g - m) * broadcast(c.one_minus_beta1);
    const Vector v = load(second_moment + i, n) * broadcast(c.beta2) + (g * g) * broadcast(c.one_minus_beta2);
    const Vector denominator = hn::Sqrt(v) * broadcast(c.inverse_sqrt_correction2) + broadcast(c.epsilon);
    const Vector w = load(master + i, n) * broadcast(decay) - broadcast(c.step_size) * (m / denominator);
    store(m, first_moment + i, n);
    store(v, second_moment + i, n);
    store(w, master + i, n);
    if (working != nullptr) store(w, working + i, n);
  });
}

void adamw(const ops::AdamW& op, const Workers& workers) {
  workers.for_each_range(op.master.elements(), 1, [&](int64_t first, int64_t end) {
    const int64_t decayed_end = std::clamp(op.decayed_elements, first, end);
    update(op, first, decayed_end, op.coefficients.decay);
    update(op, decayed_end, end, 1);
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(sum_chunk);
HWY_EXPORT(adamw);

constexpr int64_t kSumChunk = Workers::kTaskElements;

int64_t scratch_bytes(const ops::Sum& op, int) {
  return divide_up(op.x.elements(), kSumChunk) * size_of(DType::f64);
}

void run(const ops::Sum& op, const Workers& workers) {
  const int64_t size = op.x.elements();
  const int64_t chunks = divide_up(size, kSumChunk);
  auto* sums = workers.scratch<double>();
  workers.for_each_task(chunks, [&](int64_t chunk, int) {
    const int64_t first = chunk * kSumChunk;
    sums[chunk] = HWY_DYNAMIC_DISPATCH(sum_chunk)(op.x.as<float>() + first, std::min(kSumChunk, size - first),
                                                  op.squares);
  });
  double& total = *op.total.as<double>();
  total = (op.accumulate ? total : 0) + std::accumulate(sums, sums + chunks, 0.0);
}

void run(const ops::AdamW& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(adamw)(op, workers);
}

}  // namespace strata::cpu
#endif
