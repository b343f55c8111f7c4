#pragma once

#include <vector>

#include "core/unit_work.h"

namespace strata::planner {

// The sequences of a micro-batch.
struct MicroBatchSize {
  int64_t own = 1;

  // With expert parallelism: of the step's largest, to which all are padded for the exchange, and of all
  // those whose replicas exchange tokens.
  int64_t most = 0, exchanged = 0;

  auto operator<=>(const MicroBatchSize&) const = default;
};

// Each unit's work on one micro-batch. A block with experts has thousands of kernels, so units that do the
// same share a list.
struct ModelWork {
  ModelWork() = default;
  explicit ModelWork(std::vector<UnitWork> units);

  const UnitWork& of(int unit) const { return kinds[kind_of[unit]]; }

  std::vector<UnitWork> kinds;
  std::vector<int> kind_of;  // for each unit
};

}  // namespace strata::planner
