#include "planner/search/ranking.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace strata::planner {
namespace {

// How much slower a plan may be, if it spares the SSD, and if it fills no memory beyond the third.
constexpr double kWorthOfDisk = 1.021, kWorthOfMemory = 1.01, kComfortableFullness = 0.97;

}  // namespace

bool is_better(const Outcome& a, const Outcome& b) {
  const auto rank_of = [](const Outcome& outcome) {
    return std::tuple(std::llround(std::log(outcome.prediction.step_seconds) * 1e5),
                      outcome.prediction.memory.size(), outcome.choice.stages.size(), outcome.choice.settings,
                      outcome.fullness());
  };
  return rank_of(a) < rank_of(b);
}

void sort_by_preference(std::vector<const Outcome*>& outcomes) {
  std::ranges::stable_sort(outcomes, [](const Outcome* a, const Outcome* b) { return is_better(*a, *b); });
  if (outcomes.empty()) return;
  const double least = outcomes.front()->prediction.step_seconds;
  const auto end = std::ranges::find_if(outcomes, [&](const Outcome* outcome) {
    return outcome->prediction.step_seconds > kWorthOfDisk * least;
  });
  std::ranges::stable_sort(outcomes.begin(), end, {}, [&](const Outcome* outcome) {
    return std::pair(outcome->prediction.written_bytes > 0,
                     outcome->fullness() > kComfortableFullness ||
                         outcome->prediction.step_seconds > kWorthOfMemory * least);
  });
}

std::vector<Outcome> first_of_each_kind(const std::vector<const Outcome*>& outcomes, size_t most) {
  std::vector<Outcome> found;
  std::set<std::vector<int>> kinds;
  for (const Outcome* outcome : outcomes) {
    const Settings& settings = outcome->choice.settings;
    std::vector<int> kind = {settings.order == Order::round_robin ? -1 : settings.zero, settings.expert};
    for (const Choice::Stage& stage : outcome->choice.stages)
      kind.insert(kind.end(), {static_cast<int>(stage.workers.size()), stage.tensor});
    if (found.size() < most && kinds.insert(kind).second) found.push_back(*outcome);
  }
  return found;
}

}  // namespace strata::planner
