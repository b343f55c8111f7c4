#pragma once

#include <array>
#include <future>
#include <span>
#include <vector>

#include "core/rank_group.h"
#include "core/shared_error.h"
#include "data/held_file.h"
#include "engine/run/engine.h"
#include "engine/setup/sample_order.h"

namespace strata::engine {

// Reads the samples of this rank's micro-batches, and no others, while the step before is running.
class Loader {
 public:
  struct Batch {
    std::span<const Sequence> sequences;  // those of other ranks are empty
    BatchTotals totals;
  };

  // Keeps references to all three.
  Loader(const SampleOrder& order, const planner::CompiledPlan& plan, RankGroup& ranks);

  // Starts to read what `read` will probably be asked for next.
  void prefetch(Range samples);

  // All ranks. Valid until the next call. If any has lost its data, all throw a Shared<data::DataLostError>.
  Batch read(Range samples);

 private:
  void fill(Range samples, std::vector<Sequence>& sequences) const;
  std::vector<Range> cut(int64_t samples) const;

  const SampleOrder& order_;
  const Plan& plan_;
  RankGroup& ranks_;
  std::vector<bool> is_own_, is_counted_;  // by micro-batch; each is counted on one rank
  std::vector<Sequence> current_, next_;
  Range prefetched_;
  std::future<void> prefetching_;  // last, as its destructor waits
};

}  // namespace strata::engine
