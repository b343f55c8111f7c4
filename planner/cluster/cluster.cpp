#include "planner/cluster/cluster.h"

#include <fmt/format.h>

#include <map>
#include <set>
#include <tuple>

namespace strata::planner {
namespace {

auto figures_of(const NodeGroup& group) {
  return std::tie(group.site, group.network_rate, group.network_latency_seconds, group.host_bytes,
                  group.host_budget_bytes, group.host_rate, group.cores, group.nvme, group.cards);
}

}  // namespace

std::string Worker::host_name() const {
  return group->hosts.empty() ? "node" + std::to_string(node) : group->hosts[node_in_group];
}

std::vector<Worker> Cluster::workers() const {
  std::vector<Worker> all, pools;
  std::map<std::string, int> sites;
  int node = 0;
  for (const NodeGroup& group : nodes) {
    const int site = sites.try_emplace(group.site, static_cast<int>(sites.size())).first->second;
    std::vector<Worker> of_node;
    for (const Card& card : group.cards) {
      if (card.is_too_old) continue;
      Worker worker = {.card = &card,
                       .group = &group,
                       .local = static_cast<int>(&card - group.cards.data()),
                       .site = site};
      while (worker.pool < std::ssize(pools) && !(*pools[worker.pool].card == card &&
                                                  figures_of(*pools[worker.pool].group) == figures_of(group)))
        ++worker.pool;
      if (worker.pool == std::ssize(pools)) pools.push_back(worker);
      of_node.push_back(worker);
    }
    for (int copy = 0; copy < group.count; ++copy, ++node) {
      for (Worker worker : of_node) {
        worker.node = node;
        worker.node_in_group = copy;
        all.push_back(worker);
      }
    }
  }
  const std::vector<Worker> by_node = all;
  for (size_t place = 0; place < ranks.size(); ++place) all[ranks[place]] = by_node[place];
  return all;
}

std::string Cluster::describe_old_cards() const {
  std::set<std::string> names;
  for (const NodeGroup& group : nodes) {
    for (const Card& card : group.cards) {
      if (card.is_too_old) names.insert(card.name);
    }
  }
  if (names.empty()) return "";
  return fmt::format(
      "Strata needs compute capability 8.0 or newer (A100, RTX 30 series), so plans leave out each {}.",
      fmt::join(names, " and "));
}

}  // namespace strata::planner
