#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/sequence.h"

namespace strata::engine {

// What the head trains on. It is settled for the whole step, so no result depends on how that is cut into
// micro-batches.
struct Weighing {
  // For each token of each sequence in turn: the factor on the gradient of its loss.
  std::vector<float> token_weights;
  int64_t target_tokens = 0;
  double loss_scale = 0;  // turns the sum of the tokens' losses into the one that is reported
};

// Of all ranks' sequences in a step.
struct BatchTotals {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t most_tokens = 0;  // in one micro-batch

  static BatchTotals of(std::span<const Sequence> micro_batch);
  BatchTotals operator+(const BatchTotals& other) const;
};

class Objective {
 public:
  virtual ~Objective() = default;

  // `sequences` are this rank's. Reuses the memory of `weighing`.
  virtual void weigh(std::span<const Sequence> sequences, const BatchTotals& totals,
                     Weighing& weighing) const = 0;
};

// The mean of the cross-entropy over all target tokens.
std::unique_ptr<Objective> make_next_token_objective();

}  // namespace strata::engine
