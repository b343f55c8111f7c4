#pragma once

// The keys whose `auto` follows from the job and its data: the template, the sequence length, the batch and
// the rate.

#include "core/ranks.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// What `auto` comes to where no data is read, as in planning.
inline constexpr int64_t kUsualBatch = 32;

// A job that has those keys and its date settled, with the datasets that it took to settle them.
struct SettledJob {
  // All ranks. A run that goes on from a checkpoint keeps that one's values. Reports each choice with its
  // reason, and opens only the datasets that a choice depends on. Keeps references to `inputs`, `environment`
  // and `ranks`.
  SettledJob(const Job& asked, job::JobUse use, ModelInputs& inputs, const Environment& environment,
             Ranks& ranks, const checkpoint::Manifest* checkpoint = nullptr);

  // All ranks.
  std::unique_ptr<Samples> open_samples(Samples::Part part, Ranks& ranks);

  Job job;
  Datasets datasets;
};

}  // namespace strata::engine
