#pragma once

// The parts of a run that data.phases makes. The job's own keys are phase 0, and data.phases[0] is phase 1.

#include <string>
#include <vector>

#include "job/job.h"

namespace strata::job {

// Of a job that trains: its train.steps, train.epochs or train.tokens.
RunPoint budget_of(const Job& job);

// The job with the sources, length and batches of that phase.
Job in_phase(Job job, int phase);

// The start of a message about a later phase: "job.yaml:14: data.phases[0]".
std::string locate_phase(const Job& job, int phase);

// Refuses what the keys alone show to be wrong with the phases and the batch ramp.
void check_phases(const Job& job);

}  // namespace strata::job
