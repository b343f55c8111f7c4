#pragma once

// The machines that a job may run on. Rates are those that are sustained, in FLOP or bytes a second, and a
// link's is that of each direction.

#include <cstdint>
#include <string>
#include <vector>

namespace strata::planner {

// A guess: the share of their peak that products sustain in FP8, over that in bf16.
constexpr double kSustainedOfFp8 = 0.85;

// What one rank computes on: a GPU, or some of a CPU's cores.
struct Card {
  struct Arithmetic {
    double products = 0;
    double attention = 0;

    bool operator==(const Arithmetic&) const = default;
  };

  std::string name;
  int64_t memory_bytes = 0;  // for a CPU, 0 leaves only the host's limit
  Arithmetic bf16, fp32;     // bf16 is 0 where the hardware has none
  double fp8 = 0;            // of products; likewise. A CPU takes them at its other rates
  double peak_ratio = 1;     // the maker's peak over the rate of products; utilisation is counted against it
  double memory_rate = 0;
  double pcie_rate = 0;  // to and from the host
  double link_rate = 0;  // to the node's other cards; 0: through the host
  double link_latency_seconds = 3e-6;
  double launch_seconds = 5e-6;  // of each kernel
  int threads = 0;               // above 0 it is a CPU, whose memory is the host's

  bool is_too_old = false;  // for the CUDA back end, which needs compute capability 8.0

  int64_t budget_bytes = INT64_MAX;  // its rank's memory.device

  bool is_cpu() const { return threads > 0; }
  bool operator==(const Card&) const = default;
};

struct Disk {
  double read_rate = 0;  // 0: there is none
  double write_rate = 0;
  int64_t bytes = 0;  // 0: no limit

  bool operator==(const Disk&) const = default;
};

// Some equal nodes.
struct NodeGroup {
  int count = 1;
  std::vector<std::string> hosts;  // their names, if known
  std::vector<Card> cards;         // of each node, in the order of its ranks
  int64_t host_bytes = 0;
  int64_t host_budget_bytes = INT64_MAX;  // the least memory.host of its ranks
  double host_rate = 100e9;               // of its memory, as the optimizer's pass sees it
  int cores = 0;                          // that CPU ranks share; 0: one for each of their threads
  double network_rate = 0;
  double network_latency_seconds = 12e-6;
  Disk nvme;
  std::string site;  // nodes of different sites talk through the uplink
};

// A card in its place. Pointers lead into the Cluster.
struct Worker {
  const Card* card = nullptr;
  const NodeGroup* group = nullptr;
  int node = 0;   // in the whole cluster
  int local = 0;  // among the node's cards
  int site = 0;
  int pool = 0;  // workers of one pool are equal cards in equal nodes of one site
  int node_in_group = 0;

  std::string host_name() const;  // "node3" if it has none
};

// How the trainer works, for comparing with published runs of others. The default is Strata.
struct Software {
  bool fused_attention = true;
  bool overlap = true;  // without it, each rank of a replica also passes only its part to the next stage
};

struct Cluster {
  static constexpr int kMostCards = 1 << 16;

  std::vector<NodeGroup> nodes;
  double uplink_rate = 0;  // of each site, to all others
  double uplink_latency_seconds = 50e-6;
  Software software;
  bool has_rates = true;  // without them only the sizes are true
  // Of the cards, node by node, where ranks that run already are not numbered that way.
  std::vector<int> ranks;

  // In the order of their ranks. mpirun numbers those node by node. Cards that are too old are left out.
  std::vector<Worker> workers() const;

  // A sentence that names those cards, or "" if there are none.
  std::string describe_old_cards() const;
};

}  // namespace strata::planner
