#pragma once

// Round-robin order. A *wave pass* is one wave's pass through one segment. The wave passes are dealt to the
// ranks in one rotation, which runs on through the forward segments, the backward ones and the later waves.
// So a unit has no rank of its own, the two passes cut the model differently, and the heads of several waves
// can run at once.

#include <vector>

#include "parallel/schedule.h"

namespace strata::inline parallel {

struct WavePass {
  int segment = 0;
  int rank = 0;
  int first_micro_batch = 0, end_micro_batch = 0;
};

// Reads a round-robin layout.
class Rotation {
 public:
  // Keeps a reference to `plan`.
  explicit Rotation(const Plan& plan);

  // In the order they are dealt.
  std::vector<WavePass> wave_passes() const;

  bool goes_backward(int segment) const {
    return segment >= layout_.segment_count() - layout_.backward_segments;
  }
  int rank_of(int segment, int micro_batch) const;

  int forward_segment(int unit) const { return forward_segments_[unit]; }

  // Where the unit's gradients come from: for the head, its forward segment.
  int backward_segment(int unit) const { return backward_segments_[unit]; }

  // Without `trains` the backward wave passes stay empty.
  Schedule schedule(bool trains) const;

  // When the micro-batch leaves the segment.
  int64_t end_time(const Schedule& schedule, int segment, int micro_batch) const {
    return (goes_backward(segment) ? schedule.backward_end : schedule.forward_end)[segment][micro_batch];
  }

 private:
  const Plan& plan_;
  const Layout& layout_;
  std::vector<int> forward_segments_, backward_segments_;  // by unit
};

// The estimated cost of a unit in a wave pass, in FLOPs for each token.
double forward_cost(const UnitCost& unit, bool trains);
double backward_cost(const UnitCost& unit, Recompute recompute);

}  // namespace strata::inline parallel
