#pragma once

#include <string>
#include <vector>

#include "core/device.h"
#include "engine/job/job.h"
#include "models/model.h"
#include "parallel/plan.h"
#include "parallel/program.h"

namespace strata {

// A plan with its verified programs.
struct CompiledPlan {
  Plan plan;
  BatchShape shape;
  int64_t micro_batch = 0;  // sequences
  Recompute recompute = Recompute::none;
  std::vector<Program> programs;

  std::string describe() const;
  std::string describe_memory() const;
};

// Settles the micro-batch and recomputation where the job leaves them `auto`. The micro-batch changes the
// order of sums, so it follows from the machine's total memory; recomputation changes no bit, so it may
// follow from what is free. A job that does not fit is an InputError. `job` has its sequence length resolved.
CompiledPlan make_plan(const Job& job, Purpose purpose, const Model& model, Device& device);

}  // namespace strata
