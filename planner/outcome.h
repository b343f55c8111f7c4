#pragma once

#include "planner/problem.h"
#include "planner/simulator/simulate.h"

namespace strata::planner {

// A choice, simulated.
struct Outcome {
  Choice choice;
  Prediction prediction;
  Usage usage;  // of the fullest card, host or disk

  bool fits() const { return usage.fits(); }
  double fullness() const { return usage.fullness(); }
};

// Throws an InputError if the choice cannot run.
Outcome try_choice(const Choice& choice, const Problem& problem, const SimulationOptions& options = {});

}  // namespace strata::planner
