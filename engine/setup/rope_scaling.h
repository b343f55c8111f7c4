#pragma once

// model.rope_scaling: how a job gives a model more positions than its config has.

#include <span>
#include <string>

#include "job/job.h"
#include "models/model.h"
#include "parallel/plan.h"

namespace strata::engine {

// `config`, which describes `model`, with the job's scaling in the spelling that it has. Members that the job
// leaves out stay if the type does, and the positions follow from the factor. Applying it twice changes
// nothing more, so a run's own config may stand for its source's.
Json with_rope_scaling(const Job& job, const Model& model, Json config);

// The untuned `model` with that config. A scaling that the family or the job cannot take is an InputError.
Model apply_rope_scaling(const Job& job, const Model& model, Purpose purpose,
                         std::span<const Family> families);

// Sentences that tell what to set so that a model with RoPE has `length` positions.
std::string advise_on_positions(const Job& job, const Model& model, int64_t length);

// Another config of the model, with the RoPE and the positions that it is trained with.
Json with_rope_of(const Model& model, Json config);

}  // namespace strata::engine
