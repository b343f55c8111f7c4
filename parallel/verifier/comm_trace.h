#pragma once

#include <cstdint>
#include <vector>

#include "parallel/program.h"

namespace strata::inline parallel {

// One thing that a rank does which concerns the others. It is plain bytes, so that it can be sent.
struct CommEvent {
  enum class Kind : int32_t { collective, send, receive, measure };

  Kind kind = Kind::collective;
  int32_t party = 0;    // the ProcessGroup, the peer, or the measured group
  int32_t program = 0;  // a ProgramKind
  int32_t action = 0;
  uint64_t digest = 0;  // of all that both ends must agree on
  Range elements;
};

// In the order of issue.
using CommTrace = std::vector<CommEvent>;

CommTrace comm_trace_of(const std::vector<Program>& programs, const RankPlan& rank_plan);

}  // namespace strata::inline parallel
