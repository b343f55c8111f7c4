#include <hwy/cache_control.h>

#include <numeric>
#include <type_traits>

#include "core/cpu/kernels.h"
#include "core/dynamic8.h"
#include "core/error.h"
#include "core/stochastic_rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/dynamic8-inl.h"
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

constexpr hn::RebindToUnsigned<Floats> kWords;
constexpr hn::Rebind<Bf16, Floats> kHalves;
using Words = hn::Vec<decltype(kWords)>;

// The next two are the functions of core/stochastic_rounding.h, on vectors.
HWY_INLINE Words rounding_bits(uint32_t seed, Words indices) {
  Words x = hn::Xor(hn::Set(kWords, seed), indices);
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(kWords, kFirstRoundingFactor);
  x = hn::Xor(x, hn::ShiftRight<13>(x)) * hn::Set(kWords, kSecondRoundingFactor);
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE Vector round_stochastically(Vector value, Words noise) {
  const auto below_largest = hn::Abs(value) < hn::BitCast(kFloats, hn::Set(kWords, kLargestBf16Bits));
  const Vector noisy = hn::BitCast(kFloats, hn::BitCast(kWords, value) + noise);
  const Vector nan = hn::BitCast(kFloats, hn::Set(kWords, 0x7fffffff));
  return hn::IfThenElse(below_largest, noisy, hn::IfThenElse(hn::IsNaN(value), nan, value));
}

HWY_INLINE void store_state(Vector value, Words /*noise*/, float* to, int64_t count) {
  store(value, to, count);
}

HWY_INLINE void store_state(Vector value, Words noise, Bf16* to, int64_t count) {
  const Words bits = hn::ShiftRight<16>(hn::BitCast(kWords, round_stochastically(value, noise)));
  Bf16 padded[kLanes];
  hn::StoreU(hn::TruncateTo(kHalves, bits), kHalves, count == kLanes ? to : padded);
  if (count != kLanes) std::memcpy(to, padded, count * sizeof(Bf16));
}

// An ordinary store would first read the memory that it overwrites. Needs FlushStream before another thread
// reads.
HWY_INLINE void store_past_cache(Vector value, Bf16* to, int64_t count) {
  HWY_ALIGN Bf16 rounded[kLanes];
  if (count != kLanes || reinterpret_cast<uintptr_t>(to) % sizeof rounded != 0)
    return store(value, to, count);
  store(value, rounded);
  hn::Stream(hn::Load(kHalves, rounded), kHalves, to);
}

// Advances the moments, and gives what to take from the weights.
HWY_INLINE Vector adam_step(const ops::AdamWCoefficients& c, Vector gradient, Vector& m, Vector& v) {
  const Vector g = gradient * broadcast(c.gradient_scale);
  m = m + (g - m) * broadcast(c.one_minus_beta1);
  v = v * broadcast(c.beta2) + (g * g) * broadcast(c.one_minus_beta2);
  const Vector denominator = hn::Sqrt(v) * broadcast(c.inverse_sqrt_correction2) + broadcast(c.epsilon);
  return broadcast(c.step_size) * (m / denominator);
}

// Elements that share their decay and their rounding seeds.
template <typename Gradient, typename Master, typename Moment>
void update(const ops::AdamW& op, int64_t first, int64_t end, float decay) {
  const ops::AdamWCoefficients c = op.coefficients;
  const Gradient* gradient = op.gradient.as<Gradient>() + first;
  Master* master = op.master.as<Master>() + first;
  Moment* first_moment = op.m.as<Moment>() + first;
  Moment* second_moment = op.v.as<Moment>() + first;
  Bf16* working = op.working.empty() ? nullptr : op.working.as<Bf16>() + first;
  const RoundingSeeds seeds = rounding_seeds(op.rounding_key, op.first_element + first);
  Words indices = hn::Iota(kWords, 0) + hn::Set(kWords, static_cast<uint32_t>(op.first_element + first));

  for_each_vector(end - first, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(gradient + i, master + i, first_moment + i, second_moment + i);
    Vector m = load(first_moment + i, n), v = load(second_moment + i, n);
    const Vector w = load(master + i, n) * broadcast(decay) - adam_step(c, load(gradient + i, n), m, v);
    const Words noise = rounding_bits(seeds.moments, indices);
    store_state(m, hn::And(noise, hn::Set(kWords, 0xffff)), first_moment + i, n);
    store_state(v, hn::ShiftRight<16>(noise), second_moment + i, n);
    store_state(w, hn::ShiftRight<16>(rounding_bits(seeds.master, indices)), master + i, n);
    if (std::is_same_v<Master, float> && working != nullptr) store_past_cache(w, working + i, n);
    indices = indices + hn::Set(kWords, kLanes);
  });
  hwy::FlushStream();
}

// `largest` has the largest magnitude in one of its lanes.
template <bool Signed>
HWY_INLINE void encode_moments(const VectorMap<Signed>& map, const float* values, Vector largest,
                               Dynamic8Block& block) {
  block.scale = hn::GetLane(hn::MaxOfLanes(kFloats, largest));
  const Vector inverse = broadcast(inverse_of_scale(block.scale));
  for (int64_t i = 0; i < kDynamic8Elements; i += kLanes)
    map.encode(load(values + i), inverse, block.codes + i);
}

// A block's new moments wait in the first-level cache until its scales are known.
template <typename Gradient>
void update_blocks(const ops::AdamW& op, int64_t first_block, int64_t end_block) {
  const ops::AdamWCoefficients c = op.coefficients;
  const VectorMap<true> signed_map;
  const VectorMap<false> unsigned_map;
  for (int64_t block = first_block; block < end_block; ++block) {
    const int64_t first = block * kDynamic8Elements;
    const Gradient* gradient = op.gradient.as<Gradient>() + first;
    float* master = op.master.as<float>() + first;
    Bf16* working = op.working.empty() ? nullptr : op.working.as<Bf16>() + first;
    Dynamic8Block &means = op.m.as<Dynamic8Block>()[block], &squares = op.v.as<Dynamic8Block>()[block];
    const int64_t decayed = op.decayed_elements - first;
    const Vector m_scale = broadcast(means.scale), v_scale = broadcast(squares.scale);

    HWY_ALIGN float new_m[kDynamic8Elements], new_v[kDynamic8Elements];
    Vector largest_m = zeros(), largest_v = zeros();
    for (int64_t i = 0; i < kDynamic8Elements; i += kLanes) {
      prefetch_next_page(gradient + i, master + i, means.codes + i, squares.codes + i);
      Vector m = signed_map.levels(means.codes + i) * m_scale;
      Vector v = unsigned_map.levels(squares.codes + i) * v_scale;
      const Vector decay =
          first_lanes(broadcast(c.decay), std::clamp<int64_t>(decayed - i, 0, kLanes), broadcast(1));
      const Vector w = load(master + i) * decay - adam_step(c, load(gradient + i), m, v);
      store(w, master + i);
      if (working != nullptr) store_past_cache(w, working + i, kLanes);
      const auto finite = hn::And(hn::Abs(m) < broadcast(kInfinity), v < broadcast(kInfinity));
      store(m = hn::IfThenElseZero(finite, m), new_m + i);
      store(v = hn::IfThenElseZero(finite, v), new_v + i);
      largest_m = hn::Max(largest_m, hn::Abs(m));
      largest_v = hn::Max(largest_v, hn::Abs(v));
    }
    encode_moments(signed_map, new_m, largest_m, means);
    encode_moments(unsigned_map, new_v, largest_v, squares);
  }
  hwy::FlushStream();
}

void adamw_in_8_bits(const ops::AdamW& op, const Workers& workers) {
  STRATA_CHECK(op.suits_8_bits());
  const auto chosen = op.gradient.dtype == DType::bf16 ? update_blocks<Bf16> : update_blocks<float>;
  workers.for_each_range(op.master.elements() / kDynamic8Elements, kDynamic8Elements,
                         [&](int64_t first, int64_t end) { chosen(op, first, end); });
}

void adamw(const ops::AdamW& op, const Workers& workers) {
  if (has_scales(op.m.dtype)) return adamw_in_8_bits(op, workers);
  STRATA_CHECK(op.m.dtype == op.v.dtype && (op.master.dtype == DType::f32 || op.working.empty()));
  decltype(&update<float, float, float>) chosen = nullptr;
  with_type(op.gradient.dtype, [&]<typename Gradient>(Gradient) {
    with_type(op.master.dtype, [&]<typename Master>(Master) {
      with_type(op.m.dtype, [&]<typename Moment>(Moment) { chosen = update<Gradient, Master, Moment>; });
    });
  });
  workers.for_each_range(op.master.elements(), 1, [&](int64_t first, int64_t end) {
    while (first < end) {
      const bool decayed = first < op.decayed_elements;
      const int64_t stop = std::min(
          {end, decayed ? op.decayed_elements : end, first + rest_of_rounding_run(op.first_element + first)});
      chosen(op, first, stop, decayed ? op.coefficients.decay : 1);
      first = stop;
    }
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(sum_chunk);
STRATA_DISPATCH_KERNEL(AdamW, adamw);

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

}  // namespace strata::cpu
#endif
