#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "parallel/program.h"

namespace strata::inline parallel {

// Two clocks for how far apart actions are. A *call* is an action of a unit, and a *beat* a run of calls of
// one unit. Both count from 1, and any other action has the numbers of the call before it. A call on the
// side stream belongs to the beat and the visit of the one that it runs beside. Each piece of a block's
// experts has beats of its own, unless a wave's are prefetched whole.
class Pace {
 public:
  Pace(const Program& program, const Plan& plan) {
    const bool joins_pieces = plan.offload.prefetches_experts && plan.layout.wave > 1;
    int call = 0, beat = 0, unit = -1, piece = 0, visit = -1;
    for (const Action& action : program.actions) {
      call += action.runs_unit() ? 1 : 0;
      if (action.runs_unit() && action.stream != StreamKind::side_compute) {
        beat += action.unit != unit || (action.piece != piece && !joins_pieces) ? 1 : 0;
        piece = action.piece;
        unit = action.unit;
        visit = action.visit;
      }
      calls_.push_back(call);
      beats_.push_back(beat);
      visits_.push_back(visit);
    }
  }

  int call(size_t index) const { return calls_[index]; }
  int beat(size_t index) const { return beats_[index]; }

  // The first action with at least this number, or the count of actions.
  size_t start_of_call(int64_t call) const { return start_of(calls_, call); }
  size_t start_of_beat(int64_t beat) const { return start_of(beats_, beat); }
  size_t start_of_visit(int64_t visit) const { return start_of(visits_, visit); }

 private:
  static size_t start_of(const std::vector<int>& numbers, int64_t number) {
    return std::lower_bound(numbers.begin(), numbers.end(), number) - numbers.begin();
  }

  std::vector<int> calls_, beats_, visits_;
};

}  // namespace strata::inline parallel
