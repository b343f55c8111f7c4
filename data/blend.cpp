// The first source takes its share of the samples, evenly spaced; the second its share of the rest, and so
// on.

#include "data/blend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace strata::data {

Blend::Blend(std::vector<int64_t> weights) : weights_(std::move(weights)), rests_(weights_.size()) {
  std::partial_sum(weights_.rbegin(), weights_.rend(), rests_.rbegin());
  STRATA_CHECK(!weights_.empty() && std::ranges::min(weights_) >= 0 && rests_.front() > 0);
}

Blend Blend::of_shares(std::span<const double> shares) {
  const double largest = *std::ranges::max_element(shares);
  std::vector<int64_t> weights;
  for (const double share : shares)
    weights.push_back(std::max<int64_t>(share > 0 ? 1 : 0, std::llround(share / largest * 0x1p40)));
  return Blend(std::move(weights));
}

int64_t Blend::taken_by(size_t source, int64_t offered) const {
  if (weights_[source] == 0) return 0;
  __extension__ using Wide = __int128;
  return static_cast<int64_t>((Wide{offered} * weights_[source] + rests_[source] / 2) / rests_[source]);
}

Blend::Pick Blend::pick(int64_t sample_number) const {
  for (size_t source = 0;; ++source) {
    const int64_t before = taken_by(source, sample_number);
    if (taken_by(source, sample_number + 1) > before) return {source, before};
    sample_number -= before;
  }
}

std::vector<int64_t> Blend::counts(int64_t samples) const {
  std::vector<int64_t> counts(weights_.size());
  for (size_t source = 0; source < counts.size(); ++source) {
    counts[source] = taken_by(source, samples);
    samples -= counts[source];
  }
  return counts;
}

}  // namespace strata::data
