#pragma once

#include <map>
#include <utility>

#include "parallel/passes/insertions.h"

namespace strata::inline parallel {

// Actions by their time on the schedule's clock. Those of one time keep their order.
using TimedActions = std::multimap<int64_t, Action>;

// Puts each after all that has ended by its time, the actions of earlier passes included. So all ranks
// communicate in one order, and a receive is posted while its rank is still busy.
inline Program insert_by_time(Program program, TimedActions added) {
  Insertions insertions;
  size_t index = 0;
  for (auto& [time, action] : added) {
    while (index < program.actions.size() && program.actions[index].time <= time) ++index;
    action.time = time;
    if (!action.bindings.empty()) insertions.before(index, std::move(action));
  }
  return insertions.into(std::move(program));
}

// Transfers of one time form one action, so that opposing ones advance together.
inline Action& exchange_at(TimedActions& exchanges, int64_t time, ProcessGroup process_group) {
  auto found = exchanges.find(time);
  if (found == exchanges.end())
    found = exchanges.emplace(time, collective_action(ActionKind::exchange, process_group));
  return found->second;
}

}  // namespace strata::inline parallel
