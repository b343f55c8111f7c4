#pragma once

// How long one kernel or one rank's part of a collective takes, with nothing else running.

#include <span>
#include <vector>

#include "core/dtype.h"
#include "core/transport.h"
#include "core/unit_work.h"
#include "planner/cluster/cluster.h"

namespace strata::planner {

// The card's rate in this dtype.
const Card::Arithmetic& arithmetic_of(const Card& card, DType dtype);

// Of anything but a collective.
double kernel_seconds(const Work& work, const Card& card, DType dtype, const Software& software);

// What is left of a kernel's time for its arithmetic. `strata profile` finds a card's rates with it.
double arithmetic_seconds(const Work& work, double seconds, const Card& card);

// How a process group lies around one of its members, who is counted in each.
struct Reach {
  int members = 1;
  int on_node = 1;
  int in_site = 1;
  int nodes = 1;
  int sites = 1;

  auto operator<=>(const Reach&) const = default;
};

// For each of the process group's members, which are places in `workers`.
std::vector<Reach> reaches_of(std::span<const int> members, std::span<const Worker> workers);

// The bytes that one rank puts on each kind of link, in one direction.
struct Traffic {
  double link_bytes = 0;  // within the node
  double network_bytes = 0;
  double uplink_bytes = 0;
  double summed_bytes = 0;  // of memory traffic, to add up what it receives
  double latency_seconds = 0;
  double kernel_seconds = 0;  // of compression, during which the links are idle
};

// `bytes` are those of the whole tensor, and `least_shard` its smallest part's share of them.
Traffic traffic_of(Work::Kind collective, double bytes, double least_shard, const Reach& reach,
                   const Worker& worker, const Cluster& cluster);

// The same for a CompressedSum of so many bytes in fp32, which takes so many rounds. If all members are on
// one node, it compresses between them.
Traffic compressed_traffic_of(Work::Kind collective, Transport format, double bytes, double least_shard,
                              double rounds, const Reach& reach, const Worker& worker,
                              const Cluster& cluster);

// Of a message between two ranks.
Traffic traffic_of(double bytes, const Worker& own, const Worker& peer, const Cluster& cluster);

// How many ranks do the same at the same time.
struct Crowd {
  int on_node = 1;
  int in_site = 1;
};

// How long the traffic keeps each thing busy.
struct LinkSeconds {
  double link = 0;
  double pcie = 0;
  double network = 0;
  double uplink = 0;
  double cores = 0;  // a CPU rank copies and sums the bytes itself
  double latency = 0;
  double kernels = 0;

  double total() const;
};

LinkSeconds link_seconds(const Traffic& traffic, const Crowd& crowd, const Worker& worker,
                         const Cluster& cluster);

// For how long NCCL's kernels take the whole of a GPU's compute to send and receive the traffic.
double compute_seconds_of(const Traffic& traffic, const Card& card);

// Those with whom a rank makes a unit's collectives.
struct UnitPeers {
  struct Group {
    Reach reach;
    Crowd crowd;
  };

  const Group& along(Axis axis) const { return axis == Axis::expert ? expert : tensor; }

  Group tensor, expert;
};

// One of a unit's collectives, and the kernels that start with it on the side stream.
struct Overlap {
  double kernel_seconds = 0;
  double covered_seconds = 0;     // of those: the ones in which this or a later collective runs too
  double hidden_seconds = 0;      // of the collective: those in which kernels run too
  double contention_seconds = 0;  // by which the two slow each other meanwhile
};

// For each collective among `calls`. Empty if none of `kernels` is beside one.
std::vector<Overlap> overlaps_of(std::span<const Work> calls, std::span<const Work> kernels,
                                 const UnitPeers& peers, const Worker& worker, const Cluster& cluster,
                                 DType dtype);

}  // namespace strata::planner
