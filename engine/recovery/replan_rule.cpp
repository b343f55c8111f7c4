#include "engine/recovery/replan_rule.h"

#include <algorithm>
#include <cmath>

#include "planner/measured_speeds.h"

namespace strata::engine {
namespace {

constexpr double kLeastGain = 0.08;  // a smaller one may be the planner's error

}  // namespace

ReplanRule::ReplanRule(std::vector<double> speeds, double restart_seconds, int recent_replans)
    : speeds_(std::move(speeds)),
      restart_seconds_(restart_seconds),
      patience_seconds_(std::ldexp(restart_seconds, recent_replans)) {}

double ReplanRule::judge(const Sample& sample, const std::function<double()>& gain_at) {
  std::vector<double> ratios(speeds_.size());
  std::ranges::transform(sample.speeds, speeds_, ratios.begin(), std::divides());
  const auto [least, most] = std::ranges::minmax(ratios);
  changed_seconds_ = most > planner::kSpeedNoise * least ? changed_seconds_ + sample.seconds : 0;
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
