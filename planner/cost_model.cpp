#include "planner/cost_model.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/message_format.h"

namespace strata::planner {
namespace {

// Of a kernel's arithmetic and its memory traffic, the shorter hides behind the longer but for this part.
constexpr double kExposed = 0.5;

// The share of a GPU's compute that NCCL's kernels take while they keep its own links busy.
constexpr double kComputeOfCollectives = 0.5;

// Without fusion, the passes over the score matrix: the two products, masked softmax and dropout.
constexpr double kScorePassesForward = 6.5;
constexpr double kScorePassesBackward = 9.5;

// These two are fitted to published runs on mixed cards, with gigabit Ethernet and no links of their own.
constexpr double kHostPathCrowding = 0.5;     // for each card of the node
constexpr double kSustainedOfEthernet = 0.5;  // by NCCL's collectives

constexpr double kFastestEthernet = 5e9 / 8;  // to which that is applied

// A core takes about this many times as long to compress and to sum as it would to only move those bytes.
constexpr double kCompressionOnCpu = 2.5;

double overlapped(double a, double b) {
  return std::max(a, b) + kExposed * std::min(a, b);
}

// Nothing is saved by the mask, and the backward pass keeps the scores instead of computing them again.
double unfused_attention_seconds(const Work& work, const Card& card, DType dtype) {
  const bool forward = work.kind == Work::Kind::attention;
  const double flops = 2 * work.flops * (forward ? 1 : 0.8);
  const double bytes = work.bytes + work.score_bytes * (forward ? kScorePassesForward : kScorePassesBackward);
  return 4 * card.launch_seconds +
         overlapped(flops / arithmetic_of(card, dtype).products, bytes / card.memory_rate);
}

// A ring passes every member in turn. A sum may go up and down a tree of nodes instead.
double latency_of(bool sums_all, const Reach& reach, const Worker& worker, const Cluster& cluster) {
  const double link = worker.card->link_latency_seconds, network = worker.group->network_latency_seconds;
  const double far = reach.sites > 1 ? cluster.uplink_latency_seconds : 0;
  if (worker.card->is_cpu()) return (sums_all ? 2 : 1) * std::max({link, reach.nodes > 1 ? network : 0, far});
  if (sums_all) return 2 * ((reach.on_node - 1) * link + std::ceil(std::log2(reach.nodes)) * network + far);
  return (reach.members - reach.nodes) * link + (reach.nodes - 1) * network + (reach.sites - 1) * far;
}

double sustained_of(double rate, const Worker& worker) {
  return !worker.card->is_cpu() && rate <= kFastestEthernet ? kSustainedOfEthernet : 1;
}

// Within the node. Without a link of their own, GPUs copy to the host and back, over one shared path.
double link_rate_of(const Worker& worker) {
  const Card& card = *worker.card;
  if (card.link_rate > 0) return card.link_rate;
  if (card.is_cpu()) return card.memory_rate / 2;
  return card.pcie_rate / std::max(2.0, kHostPathCrowding * static_cast<double>(worker.group->cards.size()));
}

}  // namespace

const Card::Arithmetic& arithmetic_of(const Card& card, DType dtype) {
  return dtype == DType::bf16 && card.bf16.products > 0 ? card.bf16 : card.fp32;
}

double kernel_seconds(const Work& work, const Card& card, DType dtype, const Software& software) {
  const bool is_attention = work.kind == Work::Kind::attention || work.kind == Work::Kind::attention_backward;
  if (is_attention && !software.fused_attention) return unfused_attention_seconds(work, card, dtype);
  const Card::Arithmetic& rates = arithmetic_of(card, dtype);
  const double products = work.is_fp8 && !card.is_cpu() ? card.fp8 : rates.products;
  return card.launch_seconds +
         overlapped(work.flops / (is_attention ? rates.attention : products), work.bytes / card.memory_rate);
}

double arithmetic_seconds(const Work& work, double seconds, const Card& card) {
  return std::max(seconds - card.launch_seconds - kExposed * work.bytes / card.memory_rate, seconds / 2);
}

std::vector<Reach> reaches_of(std::span<const int> members, std::span<const Worker> workers) {
  std::map<int, int> on_node, in_site;
  for (const int member : members) {
    ++on_node[workers[member].node];
    ++in_site[workers[member].site];
  }
  std::vector<Reach> reaches;
  reaches.reserve(members.size());
  for (const int member : members) {
    reaches.push_back({static_cast<int>(members.size()), on_node[workers[member].node],
                       in_site[workers[member].site], static_cast<int>(on_node.size()),
                       static_cast<int>(in_site.size())});
  }
  return reaches;
}

// NCCL's rings enter each node and site once, and its members there share that.
// CPU ranks send to each other directly.
Traffic traffic_of(Work::Kind collective, double bytes, double least_shard, const Reach& reach,
                   const Worker& worker, const Cluster& cluster) {
  if (reach.members == 1) return {};
  const bool sums_all = collective == Work::Kind::all_reduce;
  const double sent = (sums_all ? 2 : 1) * bytes * (1 - least_shard);
  const auto leaving = [&](int inside) {
    if (inside == reach.members) return 0.0;
    return worker.card->is_cpu() ? sent * (reach.members - inside) / (reach.members - 1) : sent / inside;
  };
  return {.link_bytes = sent - leaving(reach.on_node),
          .network_bytes = leaving(reach.on_node) / sustained_of(worker.group->network_rate, worker),
          .uplink_bytes = leaving(reach.in_site) / sustained_of(cluster.uplink_rate, worker),
          .summed_bytes = collective == Work::Kind::all_gather ? 0 : bytes * (1 + 1.0 / reach.members),
          .latency_seconds = worker.card->launch_seconds + latency_of(sums_all, reach, worker, cluster)};
}

// A node sends each shard of another node once, and its members share that work.
Traffic compressed_traffic_of(Work::Kind collective, Transport format, double bytes, double least_shard,
                              double rounds, const Reach& reach, const Worker& worker,
                              const Cluster& cluster) {
  if (reach.members == 1) return {};
  const Card& card = *worker.card;
  const bool has_nodes = reach.nodes > 1;
  const double passes = collective == Work::Kind::all_reduce ? 2 : 1, near = has_nodes ? reach.on_node : 1;
  const double part = static_cast<double>(block_bytes(format)) / block_bytes(Transport::fp32);
  const double carried = bytes * std::max(1 / near - least_shard, 0.0);
  const double received = bytes / reach.members * ((has_nodes ? reach.nodes : reach.members) - 1);
  const double far = passes * part * std::max(carried, received);
  // The first pass reads all of the node's terms for what it carries, and the second writes only the sums.
  const double touched = bytes * (1 + 1.0 / reach.members + (passes - 1) / near) + 2 * far;
  const double hop =
      std::max({card.link_latency_seconds, has_nodes ? worker.group->network_latency_seconds : 0,
                reach.sites > 1 ? cluster.uplink_latency_seconds : 0});
  const double launches = 2 + reach.members / near;
  Traffic traffic = {
      .link_bytes = has_nodes ? passes * bytes * (1 - 1 / near) : far,
      .latency_seconds = rounds * passes *
                         (hop + (near > 1 ? card.link_latency_seconds : 0) + launches * card.launch_seconds),
      .kernel_seconds = touched / card.memory_rate * (card.is_cpu() ? kCompressionOnCpu : 1)};
  if (!has_nodes) return traffic;
  traffic.network_bytes = far / sustained_of(worker.group->network_rate, worker);
  traffic.uplink_bytes = far * (reach.members - reach.in_site) / (reach.members - reach.on_node) /
                         sustained_of(cluster.uplink_rate, worker);
  return traffic;
}

Traffic traffic_of(double bytes, const Worker& own, const Worker& peer, const Cluster& cluster) {
  const double launch = own.card->launch_seconds;
  if (own.node == peer.node)
    return {.link_bytes = bytes, .latency_seconds = launch + own.card->link_latency_seconds};
  const bool is_far = own.site != peer.site;
  return {.network_bytes = bytes,
          .uplink_bytes = is_far ? bytes : 0,
          .latency_seconds =
              launch + (is_far ? cluster.uplink_latency_seconds : own.group->network_latency_seconds)};
}

double LinkSeconds::total() const {
  return latency + kernels + std::max({link, pcie, network, uplink, cores});
}

LinkSeconds link_seconds(const Traffic& traffic, const Crowd& crowd, const Worker& worker,
                         const Cluster& cluster) {
  const Card& card = *worker.card;
  LinkSeconds seconds = {.link = traffic.link_bytes / link_rate_of(worker),
                         .latency = traffic.latency_seconds,
                         .kernels = traffic.kernel_seconds};
  if (traffic.network_bytes > 0)
    seconds.network = traffic.network_bytes * crowd.on_node / worker.group->network_rate;
  if (traffic.uplink_bytes > 0) seconds.uplink = traffic.uplink_bytes * crowd.in_site / cluster.uplink_rate;
  if (card.is_cpu()) {
    seconds.cores = (traffic.link_bytes + traffic.network_bytes) / link_rate_of(worker) +
                    traffic.summed_bytes / card.memory_rate;
  } else {
    seconds.pcie = traffic.network_bytes / card.pcie_rate +
                   (card.link_rate > 0 ? 0 : traffic.link_bytes / card.pcie_rate);
  }
  return seconds;
}

double compute_seconds_of(const Traffic& traffic, const Card& card) {
  return kComputeOfCollectives * (traffic.link_bytes + traffic.network_bytes) /
         std::max(card.link_rate, card.memory_rate / 6);
}

// The two share the GPU as tasks of the simulator's timeline do. The exchange of tokens queues several
// collectives in a row, and then the kernels that run beside them all.
std::vector<Overlap> overlaps_of(std::span<const Work> calls, std::span<const Work> kernels,
                                 const UnitPeers& peers, const Worker& worker, const Cluster& cluster,
                                 DType dtype) {
  if (std::ranges::none_of(kernels, [](const Work& work) { return work.beside >= 0; })) return {};
  std::vector<Overlap> overlaps(std::ranges::count_if(calls, &Work::is_collective));
  for (const Work& work : kernels) {
    if (work.beside >= 0 && work.beside < std::ssize(overlaps))
      overlaps[work.beside].kernel_seconds += kernel_seconds(work, *worker.card, dtype, cluster.software);
  }
  Overlap* first = nullptr;  // of such a row
  for (auto next = overlaps.begin(); const Work& call : calls) {
    if (call.beside >= 0) first = nullptr;
    if (!call.is_collective()) continue;
    Overlap& own = *next++;
    if (first == nullptr || first->kernel_seconds == 0 || call.axis != Axis::expert) first = &own;
    const auto& [reach, crowd] = peers.along(call.axis);
    const Traffic traffic = traffic_of(call.kind, call.bytes, 1.0 / reach.members, reach, worker, cluster);
    const double seconds = link_seconds(traffic, crowd, worker, cluster).total();
    own.hidden_seconds = std::clamp(first->kernel_seconds - first->covered_seconds, 0.0, seconds);
    own.contention_seconds = own.hidden_seconds * compute_seconds_of(traffic, *worker.card) / seconds;
    first->covered_seconds += own.hidden_seconds;
  }
  return overlaps;
}

}  // namespace strata::planner
