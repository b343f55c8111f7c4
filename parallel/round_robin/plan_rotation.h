#pragma once

#include "parallel/plan.h"

namespace strata::inline parallel {

// Sets the segments and owners of a round-robin layout, to suit the rest of the plan. No segment costs much
// more than the head or one block's backward pass, which bounds what a device holds at once. Neither choice
// changes a bit of the results.
void plan_rotation(Plan& plan);

// The share of a step in which the ranks would compute under the best such segments, if transfers took no
// time.
double rotation_efficiency(const Plan& plan);

// The waves to try, best first. Longer ones move less state, but a head that outweighs a rank's share needs
// several. The best is the longest that is about as efficient as any of at least `shortest` micro-batches.
std::vector<int> rotation_waves(Plan plan, int shortest);

}  // namespace strata::inline parallel
