#pragma once

// How long a step's program is, known before it is built, and shorter steps that stand in for a long one.
//
// A program grows with micro-batches x units x chunks, so a search cannot afford to build each candidate. But
// a step repeats itself: its time and memory lie on a line through those of two short ones.

#include <optional>

#include "parallel/rank_plan.h"

namespace strata::planner {

// The actions of a rank's steady step, to within about a factor of two. Those of several ranks add up.
struct StepSize {
  double once = 0;
  double each_wave = 0;
  double each_turn = 0;
  double streaming = 0;  // those of each_turn that move the chunks of experts

  StepSize& operator+=(const StepSize& other);

  // `plan` may differ in its micro-batches and its wave from the one that was sized.
  double actions(const Plan& plan) const;
};

StepSize size_step(const RankPlan& rank_plan);

// Two plans that differ from a third only in the length of their step.
struct ShorterSteps {
  Plan shorter, longer;
  double reach = 0;  // how many times their difference the third lies beyond the longer

  // The third's figure, from theirs. A longer step never takes less.
  template <typename Number>
  Number extend(Number of_shorter, Number of_longer) const {
    if (of_longer <= of_shorter) return of_longer;
    return of_longer + static_cast<Number>(reach * static_cast<double>(of_longer - of_shorter));
  }
};

// Both give nothing if the step has at most `most_actions`, or cannot be cut that way.

// With the same waves, but only as many as `most_actions` allow, or as fill the pipeline if that is more. The
// shorter has at least `least_waves`.
std::optional<ShorterSteps> with_fewer_waves(const Plan& plan, const StepSize& size, double most_actions,
                                             int least_waves);

// With as many waves and tie periods, but shorter ones.
std::optional<ShorterSteps> with_shorter_waves(const Plan& plan, const StepSize& size, double most_actions);

// Of the shortest steps that can stand in for the plan's. They follow the model and layout, not the batch.
double least_actions(const Plan& plan, const StepSize& size);

}  // namespace strata::planner
