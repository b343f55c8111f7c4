#include "checkpoint/together.h"

namespace strata::checkpoint {

void together(RankGroup& ranks, const std::function<void()>& work) {
  std::string outcome;
  try {
    work();
  } catch (const std::exception& error) {
    outcome = fmt::format("{}{}{}", dynamic_cast<const InputError*>(&error) != nullptr ? 'i' : 'f',
                          ranks.rank() == 0 ? "" : fmt::format("rank {}: ", ranks.rank()), error.what());
  }
  outcome = ranks.first_given(outcome);
  if (outcome.empty()) return;
  if (outcome.front() == 'i') throw Shared<InputError>("{}", outcome.substr(1));
  throw Shared<Error>("{}", outcome.substr(1));
}

}  // namespace strata::checkpoint
