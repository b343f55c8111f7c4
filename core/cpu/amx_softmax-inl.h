// The softmax between AMX's products. Scores are squares of sums, with a key in each row and a query in each
// lane. Exponents are in base 2: `scale` includes the factor for that.

#include <cmath>
#include <numbers>

#include "core/cpu/amx-inl.h"
#include "core/cpu/attention_task-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::amx {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// Within 1e-4, which is a fortieth of what rounding to bf16 then loses.
HWY_INLINE Vector rough_power_of_two(Vector power) {
  return power_of_two(power, {0.07706795F, 0.227644F, 0.69511701F, 1.0F});
}

// Sets the score of each key that a query does not see to minus infinity. The square's first key is `behind`
// places before its first query.
inline void mask(int64_t behind, int64_t window, float* scores) {
  if (behind >= kSide && (window == 0 || behind + kSide <= window)) return;
  const Vector hidden = broadcast(-kInfinity);
  for (int64_t lane = -behind; lane < kSide - behind; ++lane, scores += kSide) {
    const __mmask32 unseen = first_of_side(lane) | ~first_of_side(window > 0 ? lane + window : kSide);
    _mm512_mask_store_ps(scores, static_cast<__mmask16>(unseen), hidden.raw);
    _mm512_mask_store_ps(scores + kLanes, static_cast<__mmask16>(unseen >> kLanes), hidden.raw);
  }
}

// A softmax of kSide queries that sees its keys a few squares at a time.
class RunningSoftmax {
 public:
  explicit RunningSoftmax(float scale) : scale_(broadcast(scale)) {}

  // Writes 2^(scale * score - level) to `weights`, as right factors. If the level has to rise, `outputs`
  // [output_rows, kSide] is rescaled.
  void absorb(const float* scores, int64_t squares, float* weights, float* outputs, int64_t output_rows,
              Lookahead& lookahead) {
    raise_level(scores, squares, outputs, output_rows);
    const Vector scale = scale_, levels[2] = {levels_[0], levels_[1]};
    Vector totals[2] = {totals_[0], totals_[1]};
    for (; squares > 0; --squares, weights += kSquareWords) {
      for (int64_t word = 0; word < kLanes; ++word, scores += 2 * kSide) {
        lookahead.advance();
        STRATA_UNROLL
        for (int64_t half = 0; half < 2; ++half) {
          const Vector pair[2] = {
              rough_power_of_two(hn::MulSub(load(scores + half * kLanes), scale, levels[half])),
              rough_power_of_two(hn::MulSub(load(scores + half * kLanes + kSide), scale, levels[half]))};
          totals[half] += pair[0] + pair[1];
          store(Pairs::join_across(pair), weights + half * kRegisterWords + word * kLanes);
        }
      }
    }
    totals_[0] = totals[0], totals_[1] = totals[1];
  }

  // Gives what the outputs are to be multiplied by.
  void finish(int64_t queries, float* log_totals, int64_t stride, Vector (&scales)[2]) const {
    HWY_ALIGN float levels[kSide], totals[kSide];
    for (int64_t half = 0; half < 2; ++half) {
      scales[half] = broadcast(1) / totals_[half];
      store(levels_[half], levels + half * kLanes);
      store(totals_[half], totals + half * kLanes);
    }
    for (int64_t i = 0; i < queries; ++i) log_totals[i * stride] = levels[i] / kLog2E + std::log(totals[i]);
  }

 private:
  // Weights may be as large as 2 to this power, which loses no precision and spares most rescaling.
  static constexpr float kHeadroom = 8;

  HWY_INLINE void raise_level(const float* scores, int64_t squares, float* outputs, int64_t output_rows) {
    Vector peaks[8];
    STRATA_UNROLL
    for (int64_t i = 0; i < 8; ++i) peaks[i] = load(scores + i * kLanes);
    for (int64_t at = 8 * kLanes; at < squares * kSquareSums; at += 8 * kLanes) {
      STRATA_UNROLL
      for (int64_t i = 0; i < 8; ++i) peaks[i] = hn::Max(peaks[i], load(scores + at + i * kLanes));
    }
    STRATA_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      const Vector peak =
          hn::Max(hn::Max(peaks[half], peaks[half + 2]), hn::Max(peaks[half + 4], peaks[half + 6])) * scale_;
      const auto is_too_high = peak > levels_[half] + broadcast(kHeadroom);
      if (hn::AllFalse(kFloats, is_too_high)) continue;
      const Vector level = hn::IfThenElse(is_too_high, peak, levels_[half]);
      const Vector correction = rough_power_of_two(levels_[half] - level);
      levels_[half] = level;
      totals_[half] *= correction;
      for (int64_t at = half * kLanes; at < output_rows * kSide; at += kSide)
        store(load(outputs + at) * correction, outputs + at);
    }
  }

  Vector scale_;
  Vector levels_[2] = {broadcast(std::numeric_limits<float>::lowest()), levels_[0]};
  Vector totals_[2] = {zeros(), zeros()};
};

// What the backward pass knows of each of a square's queries.
struct QueryStatistics {
  HWY_ALIGN float log_totals[kSide] = {};      // in base 2
  HWY_ALIGN float mean_gradients[kSide] = {};  // dy . y
};

// The packed factors that the backward pass makes of one square of scores.
struct ScoreFactors {
  float probabilities[kSquareWords];     // left, summed over queries
  float gradients[kSquareWords];         // of the scaled scores; likewise
  float gradients_by_key[kSquareWords];  // right, summed over keys
};

// gradients: of the probabilities.
inline void softmax_backward(const QueryStatistics& queries, float scale, const float* scores,
                             const float* gradients, ScoreFactors& to, Lookahead& lookahead) {
  const Vector log_totals[2] = {load(queries.log_totals), load(queries.log_totals + kLanes)};
  const Vector means[2] = {load(queries.mean_gradients), load(queries.mean_gradients + kLanes)};
  for (int64_t key = 0; key < kSide; key += 2) {
    lookahead.advance();
    Vector rows[2];
    STRATA_UNROLL
    for (int64_t i = 0; i < 2; ++i) {
      Vector probabilities[2], products[2];
      STRATA_UNROLL
      for (int64_t half = 0; half < 2; ++half) {
        const int64_t at = (key + i) * kSide + half * kLanes;
        probabilities[half] =
            rough_power_of_two(hn::MulSub(load(scores + at), broadcast(scale), log_totals[half]));
        products[half] = probabilities[half] * (load(gradients + at) - means[half]);
      }
      store(Pairs::join_along(probabilities), to.probabilities + (key + i) * kLanes);
      store(rows[i] = Pairs::join_along(products), to.gradients + (key + i) * kLanes);
    }
    store_across(_mm512_castps_si512(rows[0].raw), _mm512_castps_si512(rows[1].raw),
                 to.gradients_by_key + key / 2 * kLanes);
  }
}

}  // namespace strata::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
#endif
