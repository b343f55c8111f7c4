#pragma once

// From noisy measurements to a cluster in which equal things have equal figures.

#include <vector>

#include "planner/cluster/cluster.h"

namespace strata::planner {

struct Link {
  double rate = 0;
  double latency_seconds = 0;
};

// Those of one kind all get their mean.
void even_out(std::vector<Card>& cards);

// `links` are between every two nodes, and each group of the cluster is one node. A node's network is its
// best link, and the slowest link between two sites is the uplink.
void describe_network(const std::vector<std::vector<Link>>& links, Cluster& cluster);

std::vector<NodeGroup> join_equal_neighbours(const std::vector<NodeGroup>& nodes);

}  // namespace strata::planner
