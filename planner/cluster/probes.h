#pragma once

// Short measurements. All ranks take each at the same time, so they share what they would share in training.

#include <vector>

#include "core/device.h"
#include "core/ranks.h"
#include "offload/store.h"
#include "planner/cluster/measured_cluster.h"

namespace strata::planner {

// Fills in the rates of arithmetic, memory and PCIe, and the launch time. A kernel runs for about `seconds`.
// A CPU's memory is measured as below.
void measure_card(Device& device, Ranks& ranks, double seconds, int64_t host_room_bytes, Card& card);

// What this rank's cores move in the optimizer's pass. On a CPU that works on four times the last-level
// caches, as far as `host_room_bytes` allow.
double measure_memory_rate(Device& device, Ranks& ranks, double seconds, int64_t host_room_bytes);

// Of the store's folders, which exist.
Disk measure_disk(Device& device, offload::StoreOptions store);

// Between the ranks of this host. Its rate is 0 for a rank that is alone.
Link measure_local_link(Device& device, Ranks& ranks, double seconds);

// Between every two hosts, which are given by their ranks, with as many ranks of each as both have. All ranks
// get the same table.
std::vector<std::vector<Link>> measure_network(Device& device, Ranks& ranks,
                                               const std::vector<std::vector<int>>& hosts, double seconds);

}  // namespace strata::planner
