#pragma once

#include <string>
#include <vector>

#include "core/device.h"
#include "engine/job/job.h"
#include "engine/ranks.h"
#include "models/model.h"
#include "parallel/program.h"

namespace strata {

// A plan, with one rank's verified programs.
struct CompiledPlan {
  Plan plan;
  BatchShape shape;
  int64_t micro_batch = 0;  // sequences
  Recompute recompute = Recompute::none;
  int rank = 0;
  std::vector<Program> programs;

  Seat seat() const { return {plan, rank}; }
  std::string describe() const;
  std::string describe_memory() const;
};

// What a plan is made from.
struct PlanInputs {
  const Job& job;  // with its sequence length and precision resolved
  Purpose purpose;
  const Layout& layout;
  const Model& whole_model;
  const Model& own_model;  // this rank's share
  Device& device;
};

// Settles the micro-batch, the wave, a pipeline's order and recomputation where the job leaves them `auto`.
// All but the last can change the order of sums, so they follow from the machines' total memory;
// recomputation changes no bit, so it may follow from what is free. A job that does not fit is an InputError.
// All ranks call this.
CompiledPlan make_plan(const PlanInputs& inputs, Ranks& ranks);

}  // namespace strata
