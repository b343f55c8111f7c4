#include <algorithm>

#include "core/ops.h"
#include "engine/objectives/objective.h"

namespace strata::engine {
namespace {

class NextToken final : public Objective {
 public:
  void weigh(std::span<const Sequence> sequences, const BatchTotals& totals,
             Weighing& weighing) const override {
    size_t tokens = 0;
    for (const Sequence& sequence : sequences) tokens += sequence.tokens.size();
    weighing.target_tokens = totals.targets;
    weighing.loss_scale = weighing.target_tokens > 0 ? 1 / static_cast<double>(weighing.target_tokens) : 0;
    weighing.token_weights.assign(tokens, static_cast<float>(weighing.loss_scale));
  }
};

}  // namespace

std::unique_ptr<Objective> make_next_token_objective() {
  return std::make_unique<NextToken>();
}

BatchTotals BatchTotals::of(std::span<const Sequence> micro_batch) {
  BatchTotals totals;
  for (const Sequence& sequence : micro_batch) {
    totals.tokens += std::ssize(sequence.tokens);
    totals.targets += std::ssize(sequence.targets) - std::ranges::count(sequence.targets, kNoTarget);
  }
  totals.most_tokens = totals.tokens;
  return totals;
}

BatchTotals BatchTotals::operator+(const BatchTotals& other) const {
  return {tokens + other.tokens, targets + other.targets, std::max(most_tokens, other.most_tokens)};
}

}  // namespace strata::engine
