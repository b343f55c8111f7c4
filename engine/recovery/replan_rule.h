#pragma once

#include <functional>
#include <vector>

namespace strata::engine {

// A restart saves the state, and then does what a start-up does.
constexpr double restart_seconds_for(double start_up_seconds) {
  return 2 * start_up_seconds;
}

// Whether a plan that saves the share `gain` of the remaining time is worth a restart. The cost of that is
// only an estimate, so it must be repaid twice.
constexpr bool repays_restart(double gain, double remaining_seconds, double restart_seconds) {
  return gain * remaining_seconds > 2 * restart_seconds;
}

// When measured speeds call for another plan. It has no clock, and does not communicate.
class ReplanRule {
 public:
  // What some steps have shown.
  struct Sample {
    std::vector<double> speeds;
    double seconds = 0;            // that they took
    double remaining_seconds = 0;  // of the run, at their pace
  };

  // `speeds` are those that the plan was made for. New ones must hold for as long as a restart takes, and
  // twice as long again for each of the `recent_replans`, so a rank that keeps changing is followed ever
  // less.
  ReplanRule(std::vector<double> speeds, double restart_seconds, int recent_replans);

  // Plans for some speeds, and gives the share of the time that this saves.
  using GainAt = std::function<double(const std::vector<double>& speeds)>;

  // Gives the gain of a restart for `speeds()` if that is due, or else 0. Planning takes a while, so
  // `gain_at` is asked at most once for each change.
  double judge(const Sample& sample, const GainAt& gain_at);

  // For which the plan was made, or has last been judged.
  const std::vector<double>& speeds() const { return speeds_; }

  // Whether it has seen a change, and wants each next sample to see if that lasts.
  bool is_waiting() const { return changed_seconds_ > 0; }

 private:
  std::vector<double> speeds_;
  double restart_seconds_, patience_seconds_;
  std::vector<double> changed_speeds_;  // their mean since the change
  double changed_seconds_ = 0;          // for which those have held
};

}  // namespace strata::engine
