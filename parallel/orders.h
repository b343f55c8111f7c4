#pragma once

#include "parallel/schedule.h"

namespace strata::inline parallel {

// Cuts each stage's turns and lists its tasks, in the layout's order. The micro-batches are dealt already,
// and the tasks get no times.
void order_tasks(const Plan& plan, std::vector<Schedule::Stage>& stages);

}  // namespace strata::inline parallel
