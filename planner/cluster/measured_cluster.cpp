#include "planner/cluster/measured_cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace strata::planner {
namespace {

// Devices of one name whose products differ by less are taken to be equal, and so are nodes and links.
constexpr double kCardNoise = 1.15, kLinkNoise = 1.3;

// Two hosts are in different sites if the link between them is this much slower than the best of each.
constexpr double kSiteGap = 3;

bool is_near(double a, double b, double ratio) {
  return a <= ratio * b && b <= ratio * a;
}

}  // namespace

void even_out(std::vector<Card>& cards) {
  std::vector<std::vector<Card*>> kinds;
  for (Card& card : cards) {
    const auto kind = std::ranges::find_if(kinds, [&](const std::vector<Card*>& members) {
      const Card& first = *members.front();
      return first.name == card.name && is_near(first.link_rate, card.link_rate, kLinkNoise) &&
             is_near(first.fp32.products + first.bf16.products, card.fp32.products + card.bf16.products,
                     kCardNoise);
    });
    (kind == kinds.end() ? kinds.emplace_back() : *kind).push_back(&card);
  }
  const auto rates_of = [](Card& card) {
    return std::array{&card.bf16.products,  &card.bf16.attention,
                      &card.fp32.products,  &card.fp32.attention,
                      &card.memory_rate,    &card.pcie_rate,
                      &card.link_rate,      &card.link_latency_seconds,
                      &card.launch_seconds, &card.fp8};
  };
  for (const std::vector<Card*>& members : kinds) {
    for (size_t figure = 0; figure < rates_of(cards.front()).size(); ++figure) {
      double sum = 0;
      for (Card* card : members) sum += *rates_of(*card)[figure];
      for (Card* card : members) *rates_of(*card)[figure] = sum / static_cast<double>(members.size());
    }
  }
}

void describe_network(const std::vector<std::vector<Link>>& links, Cluster& cluster) {
  std::vector<NodeGroup>& nodes = cluster.nodes;
  if (nodes.size() == 1) return;
  std::vector<size_t> founders, sites;
  for (size_t host = 0; host < nodes.size(); ++host) {
    const Link best = std::ranges::max(links[host], {}, &Link::rate);
    nodes[host].network_rate = best.rate;
    nodes[host].network_latency_seconds = best.latency_seconds;
  }
  for (size_t host = 0; host < nodes.size(); ++host) {
    const auto found = std::ranges::find_if(founders, [&](size_t founder) {
      return kSiteGap * links[host][founder].rate >
             std::min(nodes[host].network_rate, nodes[founder].network_rate);
    });
    sites.push_back(found - founders.begin());
    if (found == founders.end()) founders.push_back(host);
  }
  for (size_t host = 0; founders.size() > 1 && host < nodes.size(); ++host) {
    nodes[host].site = fmt::format("site{}", sites[host]);
    for (size_t other = 0; other < host; ++other) {
      if (sites[other] == sites[host] ||
          (cluster.uplink_rate > 0 && links[host][other].rate >= cluster.uplink_rate))
        continue;
      cluster.uplink_rate = links[host][other].rate;
      cluster.uplink_latency_seconds = links[host][other].latency_seconds;
    }
  }
}

std::vector<NodeGroup> join_equal_neighbours(const std::vector<NodeGroup>& nodes) {
  std::vector<NodeGroup> groups;
  for (const NodeGroup& node : nodes) {
    NodeGroup* last = groups.empty() ? nullptr : &groups.back();
    if (last == nullptr || last->cards != node.cards || last->site != node.site ||
        last->cores != node.cores ||
        !is_near(static_cast<double>(last->host_bytes), static_cast<double>(node.host_bytes), kCardNoise) ||
        !is_near(last->network_rate, node.network_rate, kLinkNoise) ||
        !is_near(last->nvme.write_rate, node.nvme.write_rate, kLinkNoise)) {
      groups.push_back(node);
      continue;
    }
    ++last->count;
    last->hosts.insert(last->hosts.end(), node.hosts.begin(), node.hosts.end());
    last->host_bytes = std::min(last->host_bytes, node.host_bytes);
    last->network_rate += (node.network_rate - last->network_rate) / last->count;
  }
  return groups;
}

}  // namespace strata::planner
