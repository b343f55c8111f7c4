#include <algorithm>

#include "core/ops.h"
#include "engine/objectives/objective.h"

namespace strata::engine {
namespace {

class NextToken final : public Objective {
 public:
  void weigh(std::span<const Sequence> sequences, Weighing& weighing) const override {
    size_t tokens = 0;
    for (const Sequence& sequence : sequences) tokens += sequence.tokens.size();
    weighing.target_tokens = count_targets(sequences);
    weighing.loss_scale = weighing.target_tokens > 0 ? 1 / static_cast<double>(weighing.target_tokens) : 0;
    weighing.token_weights.assign(tokens, static_cast<float>(weighing.loss_scale));
  }
};

}  // namespace

std::unique_ptr<Objective> make_next_token_objective() {
  return std::make_unique<NextToken>();
}

int64_t count_targets(std::span<const Sequence> sequences) {
  int64_t count = 0;
  for (const Sequence& sequence : sequences)
    count += std::ssize(sequence.targets) - std::ranges::count(sequence.targets, kNoTarget);
  return count;
}

}  // namespace strata::engine
