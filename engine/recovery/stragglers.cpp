#include "engine/recovery/stragglers.h"

#include <algorithm>

namespace strata::engine {
namespace {

// Of an even number, the lower.
double median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace

Stragglers::Stragglers(const Layout& layout, int micro_batches, std::span<const double> speeds)
    : stages_(layout.stages), loads_(planned_loads(layout, micro_batches)), is_named_(loads_.size()) {
  for (size_t rank = 0; rank < speeds.size(); ++rank) loads_[rank] *= speeds[rank];
}

std::vector<Straggler> Stragglers::judge(std::span<const Pace> paces) {
  std::vector<double> due(paces.size());
  for (const Stage& stage : stages_) {
    std::vector<double> for_each_load;
    for_each_load.reserve(stage.ranks.size());
    for (const int rank : stage.ranks) for_each_load.push_back(paces[rank].median / loads_[rank]);
    const double usual = median(for_each_load);
    for (const int rank : stage.ranks)
      due[rank] = stage.replicas() > 1 ? usual * loads_[rank] : paces[rank].best;
  }
  // A rank costs the job nothing until it is slower than the one with the most to do.
  const double planned_step = std::ranges::max(due);

  std::vector<Straggler> found;
  for (int rank = 0; rank < std::ssize(paces); ++rank) {
    const double busy = paces[rank].median;
    if (paces[rank].least > Pace::kLeastRatio * due[rank] && busy > planned_step + Pace::kLeastSeconds &&
        !is_named_[rank]) {
      found.push_back({rank, busy, due[rank], busy - planned_step});
      is_named_[rank] = true;
    }
    is_named_[rank] = is_named_[rank] && busy > (1 + Pace::kLeastRatio) / 2 * due[rank];
  }
  return found;
}

}  // namespace strata::engine
