#include "engine/recovery/replan_rule.h"

#include <algorithm>
#include <cmath>

#include "planner/measured_speeds.h"

namespace strata::engine {
namespace {

constexpr double kLeastGain = 0.08;  // a smaller one may be the planner's error
constexpr double kLeastPatienceSeconds = 10;

// In proportion: a plan does not change if all ranks slow down alike.
bool differ(const std::vector<double>& a, const std::vector<double>& b) {
  std::vector<double> ratios(a.size());
  std::ranges::transform(a, b, ratios.begin(), std::divides());
  const auto [least, most] = std::ranges::minmax(ratios);
  return most > planner::kSpeedNoise * least;
}

}  // namespace

ReplanRule::ReplanRule(std::vector<double> speeds, double restart_seconds, int recent_replans)
    : speeds_(std::move(speeds)),
      restart_seconds_(restart_seconds),
      patience_seconds_(std::ldexp(std::max(restart_seconds, kLeastPatienceSeconds), recent_replans)) {}

double ReplanRule::judge(const Sample& sample, const std::function<double()>& gain_at) {
  if (!is_waiting() || differ(sample.speeds, changed_speeds_)) {
    changed_speeds_ = sample.speeds;
    changed_seconds_ = 0;
  }
  changed_seconds_ = differ(sample.speeds, speeds_) ? changed_seconds_ + sample.seconds : 0;
  if (!is_waiting() || changed_seconds_ < patience_seconds_) return 0;

  speeds_ = sample.speeds;
  changed_seconds_ = 0;
  const auto repays = [&](double gain) {
    return repays_restart(gain, sample.remaining_seconds, restart_seconds_);
  };
  const double gain = repays(1) ? gain_at() : 0;
  return gain >= kLeastGain && repays(gain) ? gain : 0;
}

}  // namespace strata::engine
