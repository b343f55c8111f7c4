#include "launcher/plan/profile.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/cpu/cpu_device.h"
#include "core/file.h"
#include "core/text.h"
#include "data/hash.h"
#include "engine/job/paths.h"
#include "engine/job/yaml.h"
#include "engine/setup/cores.h"
#include "engine/setup/open_device.h"
#include "engine/setup/rates.h"
#include "launcher/plan/cluster_file.h"
#include "launcher/plan/job_problem.h"
#include "launcher/plan/probes.h"

namespace strata::planner {
namespace {

constexpr double kBriefSeconds = 0.3, kFullSeconds = 0.8;

constexpr int64_t kDiskProbeBytes = int64_t{64} << 20;

// What a rank has measured, as plain data.
struct Figures {
  Card::Arithmetic bf16, fp32;
  double memory_rate, pcie_rate, launch_seconds, host_rate;
  Link link;
  int64_t memory_bytes, host_bytes, threads, cores;
  Disk disk;
};

// A name that a cluster file can hold.
std::string host_name() {
  char name[256] = {};
  ::gethostname(name, sizeof name - 1);
  std::string text = name;
  std::erase_if(text, [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '.' && letter != '-' && letter != '_';
  });
  return text.starts_with('-') ? "" : text;
}

// That of offload.nvme_paths, or else of the run folder. A brief profile leaves out its size, which will
// change.
Disk measure_disk(Device& device, const Job& job, Machines::Effort effort, Reporter& reporter) {
  StoreOptions store = {.folders = job.offload.nvme_paths, .engine = job.offload.io};
  if (store.folders.empty()) store.folders = {job.output.empty() ? "." : job.output};
  try {
    for (std::filesystem::path& folder : store.folders) {
      for (folder = absolute_path(folder); !path_exists(folder) && folder.has_relative_path();)
        folder = folder.parent_path();
    }
    Rates rates;
    time_disk(rates, device, store, kDiskProbeBytes);
    return {rates.read_bytes, rates.write_bytes,
            effort == Machines::Effort::full ? room_in(store.folders) >> 30 << 30 : 0};
  } catch (const Error& error) {
    reporter.notice(fmt::format("The profile has no disk. {}", error.what()));
    return {};
  }
}

}  // namespace

Machines::Machines(const Job& job, const Environment& environment, Ranks& ranks) : job_(job), ranks_(ranks) {
  Job settled = job;
  threads_ = static_cast<int>(job.threads.value_or(share_cores(ranks, false)));
  settled.threads = threads_;
  device_ =
      ranks.together([&] { return open_device(settled, Model(), ranks.reporter(), ranks.local_rank()); });
  const DeviceInfo& info = device_->info();
  ranks.expect_same("the kind of device", info.kind, "Start one rank for each GPU, or set device: cpu.");
  card_ = {.name = info.description,
           .memory_bytes = info.shares_host_memory ? job.memory.device.value_or(0) : info.total_bytes,
           .threads = info.shares_host_memory ? threads_ : 0};

  if (const Auto<int64_t> budget = job.memory.device; budget && !card_.is_cpu())
    card_.memory_bytes = std::min(card_.memory_bytes - reserved_gpu_bytes(ranks.size()), *budget) +
                         reserved_gpu_bytes(ranks.size());

  std::map<int, size_t> places;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto [place, is_new] = places.try_emplace(ranks.host_of(rank), hosts_.size());
    (is_new ? hosts_.emplace_back() : hosts_[place->second]).push_back(rank);
  }
  host_names_ = ranks.group().all_gather(host_name());
  std::string hardware;
  const std::string own = fmt::format("{} {} {} {} {}", card_.name, card_.memory_bytes, threads_,
                                      usable_cores(), host_memory().total_bytes >> 30);
  const std::vector<std::string> all = ranks.group().all_gather(own);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    hardware += fmt::format("{} {} {}\n", places[ranks.host_of(rank)], host_names_[rank], all[rank]);
  }
  for (const std::filesystem::path& folder : job.offload.nvme_paths)
    hardware += absolute_path(folder).string() + '\n';

  store_ = environment.cache_folder / "profiles" / (digest(hardware) + ".yaml");
}

std::vector<int> Machines::rank_of_slot() const {
  std::vector<int> ranks;
  for (const std::vector<int>& host : hosts_) ranks.insert(ranks.end(), host.begin(), host.end());
  return ranks;
}

Cluster Machines::measure(Effort effort) {
  const double seconds = effort == Effort::brief ? kBriefSeconds : kFullSeconds;
  Card own = card_;
  measure_card(*device_, ranks_, seconds, own);
  const double host_rate =
      own.is_cpu() ? own.memory_rate
                   : measure_memory_rate(*open_cpu_device({.threads = threads_}), ranks_, seconds / 2);
  const Link link = measure_local_link(*device_, ranks_, seconds);
  const Disk disk =
      ranks_.local_rank() == 0 ? measure_disk(*device_, job_, effort, ranks_.reporter()) : Disk();
  const std::vector<Figures> figures = ranks_.share(
      Figures{own.bf16, own.fp32, own.memory_rate, own.pcie_rate, own.launch_seconds, host_rate, link,
              own.memory_bytes, host_memory().total_bytes, own.threads, usable_cores(), disk});
  const std::vector<std::string> names = ranks_.group().all_gather(own.name);
  std::vector<Card> cards;
  cards.reserve(figures.size());
  for (const Figures& each : figures) {
    cards.push_back({.name = names[cards.size()],
                     .memory_bytes = each.memory_bytes,
                     .bf16 = each.bf16,
                     .fp32 = each.fp32,
                     .memory_rate = each.memory_rate,
                     .pcie_rate = each.pcie_rate,
                     .link_rate = each.link.rate,
                     .link_latency_seconds = each.link.latency_seconds,
                     .launch_seconds = each.launch_seconds,
                     .threads = static_cast<int>(each.threads)});
  }
  even_out(cards);

  Cluster cluster;
  const bool has_names = std::ranges::all_of(hosts_, [&](const std::vector<int>& host) {
    const std::string& name = host_names_[host.front()];
    return !name.empty() && std::ranges::count(host_names_, name) == std::ssize(host);
  });
  for (const std::vector<int>& host : hosts_) {
    NodeGroup& node = cluster.nodes.emplace_back(NodeGroup{.host_bytes = INT64_MAX, .host_rate = 0});
    if (has_names) node.hosts = {host_names_[host.front()]};
    node.nvme = figures[host.front()].disk;
    int threads = 0;
    for (const int rank : host) {
      node.cards.push_back(cards[rank]);
      node.host_bytes = std::min(node.host_bytes, figures[rank].host_bytes >> 20 << 20);
      node.host_rate += figures[rank].host_rate;
      threads += cards[rank].threads;
      if (own.is_cpu()) node.cores = std::max({node.cores, threads, static_cast<int>(figures[rank].cores)});
    }
  }
  describe_network(measure_network(*device_, ranks_, hosts_, seconds), cluster);
  cluster.nodes = join_equal_neighbours(cluster.nodes);

  const std::string text = to_yaml(cluster);
  if (ranks_.is_first()) {
    try {
      std::filesystem::create_directories(store_.parent_path());
      write_file_atomically(store_, text);
    } catch (const std::exception& error) {
      ranks_.reporter().notice(fmt::format("The profile is not kept for later jobs. {}", error.what()));
    }
  }
  return parse_cluster(text, "the profile");  // as later jobs will read it
}

// One that is missing or damaged is no error, as it can be measured again.
Cluster Machines::stored_profile() {
  std::string text;
  try {
    if (ranks_.is_first()) text = read_file(store_, kMaxYamlBytes);
    if (std::ssize(parse_cluster(text, store_.string()).slots()) != ranks_.size()) text.clear();
  } catch (const Error&) {
    text.clear();
  }
  text = ranks_.group().all_gather(text).front();
  return text.empty() ? measure(Effort::brief) : parse_cluster(text, store_.string());
}

}  // namespace strata::planner
