#include "engine/recovery/stragglers.h"

#include <algorithm>

namespace strata::engine {
namespace {

// In each of the latest steps, a straggler takes this many times its due, and costs the job at least this
// long.
constexpr double kLeastRatio = 1.15, kLeastLostSeconds = 0.02;

// Of an even number, the lower.
double median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace

Stragglers::Stragglers(const Layout& layout, int micro_batches) : ranks_(layout.rank_count()) {
  for (int number = 0; number < layout.stage_count(); ++number) {
    const Stage& stage = layout.stages[number];
    const std::vector<int> dealt = deal_micro_batches(stage, micro_batches);
    for (int place = 0; place < std::ssize(stage.ranks); ++place) {
      const int replica = place / stage.tensor;
      const auto taken = static_cast<double>(std::max<int64_t>(std::ranges::count(dealt, replica), 1));
      ranks_[stage.ranks[place]] = {
          number, replica, taken / static_cast<double>(std::max<int64_t>(stage.batch_shares[replica], 1))};
    }
  }
}

double Stragglers::planned_pace(const Rank& rank, const std::vector<double>& medians) const {
  std::vector<double> paces;
  bool has_others = false;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (ranks_[i].stage != rank.stage) continue;
    paces.push_back(medians[i]);
    has_others = has_others || ranks_[i].replica != rank.replica;
  }
  return has_others ? median(paces) : rank.best_pace;
}

std::vector<Straggler> Stragglers::add_step(const std::vector<double>& busy_seconds) {
  for (size_t i = 0; i < ranks_.size(); ++i) ranks_[i].paces.push_back(busy_seconds[i] / ranks_[i].load);
  if (ranks_.front().paces.size() < kSteps) return {};

  std::vector<double> medians;
  for (Rank& rank : ranks_) {
    const double pace = medians.emplace_back(median(rank.paces));
    if (rank.best_pace == 0 || pace < rank.best_pace) rank.best_pace = pace;
  }
  std::vector<double> planned;
  // A rank costs the job nothing until it is slower than the one with the most to do.
  double planned_step = 0;
  for (const Rank& rank : ranks_)
    planned_step = std::max(planned_step, planned.emplace_back(planned_pace(rank, medians)) * rank.load);

  std::vector<Straggler> found;
  for (int number = 0; number < std::ssize(ranks_); ++number) {
    Rank& rank = ranks_[number];
    const double busy = medians[number] * rank.load;
    if (std::ranges::min(rank.paces) > kLeastRatio * planned[number] &&
        busy > planned_step + kLeastLostSeconds && !rank.is_named) {
      found.push_back({number, busy, planned[number] * rank.load, busy - planned_step});
      rank.is_named = true;
    }
    rank.is_named = rank.is_named && medians[number] > (1 + kLeastRatio) / 2 * planned[number];
    rank.paces.clear();
  }
  return found;
}

}  // namespace strata::engine
