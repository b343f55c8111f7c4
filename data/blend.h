#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace strata::data {

// Deals sample numbers to sources in proportion to their weights. It keeps no state, and after any number of
// samples each source is within one sample of its share for every source up to it.
class Blend {
 public:
  struct Pick {
    size_t source;
    int64_t number;  // among that source's samples
  };

  // A weight may be 0, but not all. With whole weights, each run of as many samples as their sum gives every
  // source exactly its weight.
  explicit Blend(std::vector<int64_t> weights);
  static Blend of_shares(std::span<const double> shares);

  Pick pick(int64_t sample_number) const;

  // How many of the first `samples` go to each source.
  std::vector<int64_t> counts(int64_t samples) const;

  const std::vector<int64_t>& weights() const { return weights_; }

 private:
  int64_t taken_by(size_t source, int64_t offered) const;

  std::vector<int64_t> weights_;
  std::vector<int64_t> rests_;  // the sum of the weights from each on
};

}  // namespace strata::data
