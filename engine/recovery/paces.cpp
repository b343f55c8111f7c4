#include "engine/recovery/paces.h"

#include <algorithm>

namespace strata::engine {

double busy_part_of(double seconds, const WaitSeconds& waits) {
  for (int number = 0; number < kWaitCauseCount; ++number) {
    const auto cause = static_cast<WaitCause>(number);
    if (cause != WaitCause::link && cause != WaitCause::host_update) seconds -= waits[number];
  }
  return std::max(seconds, 0.0);
}

std::vector<double> planned_loads(const Layout& layout, int micro_batches) {
  std::vector<double> loads(layout.rank_count());
  for (const Stage& stage : layout.stages) {
    std::vector<int64_t> taken(stage.replicas());
    for (const int replica : deal_micro_batches(stage, micro_batches)) ++taken[replica];
    for (int place = 0; place < std::ssize(stage.ranks); ++place) {
      const int replica = place / stage.tensor;
      loads[stage.ranks[place]] = static_cast<double>(std::max<int64_t>(taken[replica], 1)) /
                                  static_cast<double>(std::max<int64_t>(stage.batch_shares[replica], 1));
    }
  }
  return loads;
}

PaceMeter::PaceMeter(const Layout& layout, int micro_batches, RankGroup& ranks)
    : ranks_(ranks), load_(planned_loads(layout, micro_batches)[ranks.rank()]) {
  for (const Stage& stage : layout.stages) {
    if (stage.replicas() == 1 || std::ranges::count(stage.ranks, ranks.rank()) == 0) continue;
    stage_ = ranks.subset(stage.ranks);
    tensor_ = stage.tensor;
  }
}

bool PaceMeter::add_step(double busy_seconds) {
  seconds_.push_back(busy_seconds);
  if (seconds_.size() < Pace::kSteps) return false;
  std::ranges::sort(seconds_);
  const double median = seconds_[(Pace::kSteps - 1) / 2];
  if (first_median_ == 0) pace_.best = first_median_ = median;
  pace_ = {seconds_.front(), median, seconds_.back(), std::min(pace_.best, median)};
  seconds_.clear();
  return true;
}

// At the mean pace of the stage's other replicas, or else at its own first. The ranks of one replica wait for
// each other unmeasured, and so take the same time.
double PaceMeter::due_seconds(double Pace::*figure) {
  if (!stage_) return first_median_;
  const double own = pace_.*figure / load_;
  return load_ * (stage_->sum(own) - tensor_ * own) / (stage_->size() - tensor_);
}

std::vector<Pace> PaceMeter::exchange(bool are_wanted) {
  // Others that were slow in only some steps do not make this rank fast.
  const double due = due_seconds(&Pace::median), least_due = due_seconds(&Pace::least);
  const auto exceeds = [](double longer, double shorter) {
    return longer > std::max(Pace::kLeastRatio * shorter, shorter + Pace::kLeastSeconds);
  };
  const bool has_changed =
      exceeds(pace_.least, known_ratio_ * due) || exceeds(known_ratio_ * least_due, pace_.most);
  if (!ranks_.max(has_changed || are_wanted)) return {};

  if (has_changed && due > 0) known_ratio_ = pace_.median / due;
  std::vector<Pace> paces;
  for (const std::string& each : ranks_.all_gather(to_message(pace_)))
    paces.push_back(from_message<Pace>(each));
  return paces;
}

}  // namespace strata::engine
