#include "engine/recovery/replan_rule.h"

#include <algorithm>
#include <cmath>

#include "planner/measured_speeds.h"

namespace strata::engine {
namespace {

constexpr double kLeastGain = 0.08;  // a smaller one may be the planner's error
constexpr double kLeastPatienceSeconds = 10;

// Speeds this far from their mean since a change are another change.
constexpr double kMostWavering = 1.35;

// How far two lists of speeds are from being in proportion. No plan changes if all ranks slow down alike.
double spread(const std::vector<double>& a, const std::vector<double>& b) {
  std::vector<double> ratios(a.size());
  std::ranges::transform(a, b, ratios.begin(), std::divides());
  const auto [least, most] = std::ranges::minmax(ratios);
  return most / least;
}

}  // namespace

ReplanRule::ReplanRule(std::vector<double> speeds, double restart_seconds, int recent_replans)
    : speeds_(std::move(speeds)),
      restart_seconds_(restart_seconds),
      patience_seconds_(std::ldexp(std::max(restart_seconds, kLeastPatienceSeconds), recent_replans)) {}

double ReplanRule::judge(const Sample& sample, const GainAt& gain_at) {
  if (!is_waiting() || spread(sample.speeds, changed_speeds_) > kMostWavering) {
    changed_speeds_ = sample.speeds;
    changed_seconds_ = 0;
  }
  changed_seconds_ =
      spread(sample.speeds, speeds_) > planner::kSpeedNoise ? changed_seconds_ + sample.seconds : 0;
  if (!is_waiting()) return 0;
  for (size_t rank = 0; rank < speeds_.size(); ++rank)
    changed_speeds_[rank] +=
        (sample.speeds[rank] - changed_speeds_[rank]) * sample.seconds / changed_seconds_;
  if (changed_seconds_ < patience_seconds_) return 0;

  speeds_ = changed_speeds_;
  changed_seconds_ = 0;
  const auto repays = [&](double gain) {
    return repays_restart(gain, sample.remaining_seconds, restart_seconds_);
  };
  const double gain = repays(1) ? gain_at(speeds_) : 0;
  return gain >= kLeastGain && repays(gain) ? gain : 0;
}

}  // namespace strata::engine
