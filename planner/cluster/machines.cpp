#include "planner/cluster/machines.h"

#include <unistd.h>
#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <set>

#include "core/cpu/cpu_device.h"
#include "core/file.h"
#include "core/hash.h"
#include "job/yaml.h"
#include "offload/disk_space.h"
#include "planner/cluster/cluster_file.h"
#include "planner/cluster/probes.h"
#include "planner/memory/limits.h"

namespace strata::planner {
namespace {

constexpr double kBriefSeconds = 0.3, kFullSeconds = 0.8;
constexpr int kProbesVersion = 3;    // a stored profile of another version is measured again
constexpr double kUnmeasured = 1e9;  // stands for any rate, since 0 means that the hardware is missing

// What a rank knows at once, and what it measures, as plain data.
struct OwnSizes {
  int64_t device_bytes, host_bytes, device_budget, host_budget, disk_bytes;
  int threads, cores;
  int has_bf16, has_fp8;  // not bool: without padding, equal ranks give equal bytes
};
struct OwnRates {
  Card::Arithmetic bf16, fp32;
  double memory_rate, pcie_rate, launch_seconds, host_rate;
  Link link;
  Disk disk;
};

// A name that a cluster file can hold.
std::string host_name() {
  char name[256] = {};
  ::gethostname(name, sizeof name - 1);
  std::string text = name;
  std::erase_if(text, std::not_fn(suits_host_name));
  return text.starts_with('-') ? "" : text;
}

}  // namespace

Machines::Machines(const DeviceInfo& device, int threads, const Job::Memory& budgets,
                   offload::StoreOptions store, const std::filesystem::path& cache_folder, Ranks& ranks)
    : ranks_(ranks), threads_(threads), store_(std::move(store)), sizes_{.has_rates = false} {
  const bool is_cpu = device.shares_host_memory;
  const int64_t disk_bytes = ranks.together([&] {
    return ranks.host_group().rank() == 0 ? offload::room_in(store_.folders, store_.system_calls) : 0;
  });
  const std::vector<OwnSizes> all = ranks.share(OwnSizes{
      is_cpu ? 0 : device.total_bytes, host_memory().total_bytes >> 20 << 20,
      budgets.device.value_or(INT64_MAX), budgets.host.value_or(INT64_MAX), std::max<int64_t>(disk_bytes, 1),
      is_cpu ? threads : 0, usable_cores(), device.has_bf16 ? 1 : 0, device.has_fp8 && !is_cpu ? 1 : 0});
  const std::vector<std::string> names = ranks.group().all_gather(device.description),
                                 hosts = ranks.group().all_gather(host_name());

  std::map<int, size_t> places;
  std::string hardware = fmt::format("probes {}\n", kProbesVersion);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const OwnSizes& own = all[rank];
    const auto [place, is_new] = places.try_emplace(ranks.host_of(rank), hosts_.size());
    if (is_new) {
      hosts_.emplace_back();
      sizes_.nodes.push_back({.hosts = {hosts[rank]},
                              .host_bytes = own.host_bytes,
                              .nvme = {kUnmeasured, kUnmeasured, own.disk_bytes}});
    }
    hosts_[place->second].push_back(rank);
    NodeGroup& node = sizes_.nodes[place->second];
    node.host_bytes = std::min(node.host_bytes, own.host_bytes);
    node.host_budget_bytes = std::min(node.host_budget_bytes, own.host_budget);
    node.cards.push_back({.name = names[rank],
                          .memory_bytes = own.device_bytes,
                          .bf16 = {own.has_bf16 != 0 ? kUnmeasured : 0},
                          .fp8 = own.has_fp8 != 0 ? kUnmeasured : 0,
                          .threads = own.threads,
                          .budget_bytes = own.device_budget});
    int node_threads = 0;
    for (const Card& card : node.cards) node_threads += card.threads;
    if (is_cpu) node.cores = std::max({node.cores, node_threads, own.cores});
    hardware += fmt::format("{} {} {} {} {} {}\n", place->second, names[rank], own.device_bytes, own.threads,
                            own.cores, own.host_bytes >> 30);
  }
  for (const std::vector<int>& host : hosts_)
    sizes_.ranks.insert(sizes_.ranks.end(), host.begin(), host.end());
  // The names are of use only if they tell the hosts apart.
  const std::set<std::string> distinct(hosts.begin(), hosts.end());
  if (distinct.size() != hosts_.size() || distinct.contains("")) {
    for (NodeGroup& node : sizes_.nodes) node.hosts.clear();
  }

  // Each disk has a profile of its own.
  for (const std::filesystem::path& folder : store_.folders)
    hardware += fmt::format("{}\n", offload::file_system_of(folder));
  if (cache_folder.empty()) return;
  profile_path_ = cache_folder / "profiles" / (digest(hardware) + ".yaml");
  for (const std::string& host : hosts) hardware += host + '\n';
  profile_of_sites_path_ = cache_folder / "profiles" / (digest(hardware) + ".yaml");
}

const Cluster& Machines::profile(Device& device) {
  if (profile_) return *profile_;
  const Cluster stored = stored_profile(device);
  profile_ = stored;
  profile_->nodes.clear();
  profile_->ranks = sizes_.ranks;
  for (const NodeGroup& group : stored.nodes) {
    for (int copy = 0; copy < group.count; ++copy) {
      const NodeGroup& now = sizes_.nodes.at(profile_->nodes.size());
      NodeGroup& node = profile_->nodes.emplace_back(group);
      node.count = 1;
      node.hosts = now.hosts;
      node.host_budget_bytes = now.host_budget_bytes;
      node.host_bytes = now.host_bytes;
      node.nvme.bytes = now.nvme.bytes;
      // Nodes with about as much free disk get the least of those, so that the search takes them as alike.
      for (const NodeGroup& other : sizes_.nodes) {
        if (std::bit_floor<uint64_t>(other.nvme.bytes) == std::bit_floor<uint64_t>(now.nvme.bytes))
          node.nvme.bytes = std::min(node.nvme.bytes, other.nvme.bytes);
      }
      if (node.nvme.read_rate == 0) node.nvme.bytes = 0;
      for (size_t local = 0; local < node.cards.size(); ++local) {
        node.cards[local].memory_bytes = now.cards.at(local).memory_bytes;
        node.cards[local].budget_bytes = now.cards.at(local).budget_bytes;
      }
    }
  }
  return *profile_;
}

// One that is missing or damaged is no error, as it can be measured again.
Cluster Machines::stored_profile(Device& device) {
  std::string text;
  try {
    if (ranks_.is_first())
      text = read_file(path_exists(profile_of_sites_path_) ? profile_of_sites_path_ : profile_path_,
                       job::kMaxYamlBytes);
    const auto nodes_of = [](const Cluster& cluster) {
      std::multiset<int> nodes;
      for (const Worker& worker : cluster.workers()) nodes.insert(worker.node);
      return nodes;
    };
    if (nodes_of(parse_cluster(text, profile_path_.string())) != nodes_of(sizes_)) text.clear();
  } catch (const Error&) {
    text.clear();
  }
  text = ranks_.group().from_first(text);
  return text.empty() ? measure(device, Effort::brief) : parse_cluster(text, profile_path_.string());
}

// A brief profile leaves out the disk's size, which will change.
Disk Machines::measure_own_disk(Device& device, Effort effort) {
  try {
    offload::StoreOptions store = store_;
    for (std::filesystem::path& folder : store.folders) folder = existing_part(folder);
    Disk disk = measure_disk(device, store);
    if (effort == Effort::full) disk.bytes = offload::room_in(store.folders) >> 30 << 30;
    return disk;
  } catch (const Error& error) {
    ranks_.reporter().notice(fmt::format("The profile has no disk. {}", error.what()));
    return {};
  }
}

Cluster Machines::measure(Device& device, Effort effort) {
  const double seconds = effort == Effort::brief ? kBriefSeconds : kFullSeconds;
  const std::vector<Worker> workers = sizes_.workers();
  Card own = {.threads = workers[ranks_.rank()].card->threads};
  const NodeGroup& own_node = *workers[ranks_.rank()].group;
  const int64_t room =
      std::min(host_memory().free_bytes, own_node.host_budget_bytes) / 2 / std::ssize(own_node.cards);
  measure_card(device, ranks_, seconds, room, own);
  const double host_rate =
      own.is_cpu() ? own.memory_rate
                   : measure_memory_rate(*open_cpu_device({.threads = threads_}), ranks_, seconds / 2, room);
  const Link link = measure_local_link(device, ranks_, seconds);
  const Disk disk = ranks_.local_rank() == 0 ? measure_own_disk(device, effort) : Disk();
  const std::vector<OwnRates> all = ranks_.share(OwnRates{own.bf16, own.fp32, own.memory_rate, own.pcie_rate,
                                                          own.launch_seconds, host_rate, link, disk});

  // A cluster file has no budgets, so a rank's shows as the size of its card.
  std::vector<Card> cards;
  for (const OwnRates& each : all) {
    const Card& card = *workers[cards.size()].card;
    const int64_t reserved = reserved_device_bytes(card, ranks_.size());
    const bool is_limited = card.budget_bytes < (card.is_cpu() ? INT64_MAX : card.memory_bytes - reserved);
    cards.push_back({.name = card.name,
                     .memory_bytes = is_limited ? card.budget_bytes + reserved : card.memory_bytes,
                     .bf16 = each.bf16,
                     .fp32 = each.fp32,
                     .fp8 = card.fp8 > 0 ? 2 * kSustainedOfFp8 * each.bf16.products : 0,  // twice the peak
                     .memory_rate = each.memory_rate,
                     .pcie_rate = each.pcie_rate,
                     .link_rate = each.link.rate,
                     .link_latency_seconds = each.link.latency_seconds,
                     .launch_seconds = each.launch_seconds,
                     .threads = card.threads});
  }
  even_out(cards);

  Cluster cluster = {.nodes = sizes_.nodes};
  for (size_t host = 0; host < hosts_.size(); ++host) {
    NodeGroup& node = cluster.nodes[host];
    node.nvme = all[hosts_[host].front()].disk;
    node.host_rate = 0;
    node.cards.clear();
    for (const int rank : hosts_[host]) {
      node.cards.push_back(cards[rank]);
      node.host_rate += all[rank].host_rate;
    }
  }
  describe_network(measure_network(device, ranks_, hosts_, seconds), cluster);
  cluster.nodes = join_equal_neighbours(cluster.nodes);

  // A disk that could not be measured may work next time.
  const bool is_whole =
      std::ranges::all_of(cluster.nodes, [](const NodeGroup& node) { return node.nvme.read_rate > 0; });
  const std::string text = to_yaml(cluster);
  if (ranks_.is_first() && is_whole && !profile_path_.empty()) {
    try {
      std::filesystem::create_directories(profile_path_.parent_path());
      std::filesystem::remove(profile_of_sites_path_);
      write_file_atomically(cluster.uplink_rate > 0 ? profile_of_sites_path_ : profile_path_, text);
    } catch (const std::exception& error) {
      ranks_.reporter().notice(fmt::format("The profile is not kept for later jobs. {}", error.what()));
    }
  }
  return parse_cluster(text, "the profile");  // as later jobs will read it
}

}  // namespace strata::planner
