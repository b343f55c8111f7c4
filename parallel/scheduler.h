#pragma once

// The two ways to share a model among ranks. In a pipeline each stage keeps its own units, and in round-robin
// order (round_robin/) any rank takes any unit in turn. All other passes and checks serve both.

#include <functional>

#include "parallel/program.h"
#include "parallel/schedule.h"

namespace strata::inline parallel {

class Scheduler {
 public:
  virtual ~Scheduler() = default;

  // Fills in the parts of the layout that depend on the rest of the plan.
  virtual void complete(Plan& /*plan*/) const {}

  // Whether the stage ever runs each unit.
  virtual std::vector<bool> units_of(const Plan& plan, int stage) const = 0;
  // Of a group that the rank uses.
  virtual Placement place(const RankPlan& rank_plan, int group) const = 0;

  // Without `trains` there are only forward passes.
  virtual Schedule schedule(const Plan& plan, bool trains) const = 0;

  // A pass: sends what flows between units of different ranks, at the time that it is ready.
  virtual Program add_transfers(Program program, const RankPlan& rank_plan,
                                const Schedule& schedule) const = 0;
  // A pass: binds gradients to the units that compute them, and brings each sum to the rank that updates it.
  virtual Program add_reductions(Program program, const RankPlan& rank_plan,
                                 const Schedule& schedule) const = 0;

  // For the verifier: whether the rank must run a unit's forward pass on a micro-batch.
  virtual std::function<bool(int unit, int micro_batch)> forward_duties(const RankPlan& rank_plan) const = 0;
  // Checks what add_reductions promises. `originals` is the program with each copy taken for its original.
  virtual void verify(const Program& program, const Program& originals, const RankPlan& rank_plan) const = 0;
};

const Scheduler& scheduler_of(const Layout& layout);

}  // namespace strata::inline parallel
