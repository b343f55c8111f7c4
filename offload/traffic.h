#pragma once

// What offloading moves in a step, and how much compute hides it.

#include "parallel/program.h"

namespace strata::offload {

// Of one rank, per second.
struct Rates {
  double flops = 0;
  double link_bytes = 0;  // each way between the host and the device
  double read_bytes = 0, write_bytes = 0;
  double host_update_elements = 0;
};

struct Traffic {
  int64_t loaded_bytes = 0, stored_bytes = 0;
  int64_t read_bytes = 0, written_bytes = 0;
  int64_t host_update_elements = 0;

  void add(const Program& program, const Action& action);

  // Of the busiest of the link's two ways, the disk and the host's cores.
  double seconds(const Rates& rates) const;
};

Traffic traffic_of(const Program& program);

// The tokens of one replica in a steady step whose compute takes as long as the traffic of its state. Updates
// must hide behind the forward pass alone. Infinite if the traffic of activations outlasts compute at any
// number.
double hiding_tokens(const Program& steady_step, const RankPlan& rank_plan, int64_t micro_batch_tokens,
                     const Rates& rates);

}  // namespace strata::offload
