#include "planner/outcome.h"

namespace strata::planner {

Outcome try_choice(const Choice& choice, const Problem& problem, const SimulationOptions& options) {
  Outcome outcome = {choice, simulate(problem.scenario(choice), problem.cluster, options)};
  outcome.usage = problem.limits(choice).fullest(outcome.prediction.memory);
  return outcome;
}

}  // namespace strata::planner
