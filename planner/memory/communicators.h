#pragma once

// An estimate of the device memory that NCCL takes, for choosing among plans. It follows from the layout and
// the card's size alone, as those choices must. A job that runs measures it.

#include "core/transport.h"
#include "planner/choice.h"
#include "planner/cluster/cluster.h"

namespace strata::planner {

// Of one rank.
struct Communicators {
  int groups = 0;      // process groups with a communicator of their own
  int near_peers = 0;  // on its node, that it sends to and receives from; on each communicator again

  // Of a job in which all ranks are replicas.
  static Communicators of_replicas(int ranks) { return {ranks > 1 ? 2 : 0}; }

  int64_t bytes(const Card& card) const;
};

// Where a rank stands in a job.
struct Surroundings {
  int ranks = 1;
  int node_ranks = 1;
  int stages = 1;
  int stage_ranks = 1;
  int tensor = 1;
  Transport transport = Transport::fp32;
};

Communicators communicators_of(const Settings& settings, const Surroundings& around);

}  // namespace strata::planner
