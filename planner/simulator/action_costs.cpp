#include "planner/simulator/action_costs.h"

#include <algorithm>
#include <cmath>

namespace strata::planner {
namespace {

// Where a resource has two directions, the inward one follows.
enum OfCard : uint8_t { kCompute, kMemory, kLink, kPcie = kLink + 2, kOfCard = kPcie + 2 };
enum OfNode : uint8_t { kCores, kHostMemory, kDisk, kNetwork, kOfNode = kNetwork + 2 };

constexpr double kRateOfNoDisk = 1e9;  // such a plan does not fit, but is still timed

// What an action reads and writes in one tier.
struct Touched {
  double read = 0, written = 0;

  double all() const { return read + written; }
};

Touched touched_in(Tier tier, const Program& program, const Action& action) {
  Touched touched;
  for (const Binding& binding : action.bindings) {
    if (program.buffers[binding.buffer].tier != tier) continue;
    if (binding.access != Access::write) touched.read += program.bytes_of(binding);
    if (binding.access != Access::read) touched.written += program.bytes_of(binding);
  }
  return touched;
}

int cores_of(const NodeGroup& node) {
  if (node.cores > 0) return node.cores;
  int threads = 0;
  for (const Card& card : node.cards) threads += card.threads;
  return threads;
}

}  // namespace

void Demand::join(const Demand& other) {
  if (other.seconds > seconds) {
    seconds = other.seconds;
    spending = other.spending;
  }
  has_collectives = has_collectives || other.has_collectives;
  for (const auto& [resource, own] : other.busy) busy[resource] += own;
  for (const auto& [resource, share] : other.blocks) blocks[resource] += share;
}

Timeline::Cost Demand::cost() const {
  Timeline::Cost cost = {seconds};
  for (const auto& [resource, own] : busy) cost.seconds = std::max(cost.seconds, own);
  std::map<int, double> shares = blocks;
  for (const auto& [resource, own] : busy) shares[resource] += own / cost.seconds;
  for (const auto& [resource, share] : shares) cost.loads.push_back({resource, std::min(share, 1.0)});
  return cost;
}

// Adds up one cohort's demand, a piece of work after another.
class ActionCosts::Builder {
 public:
  Builder(const ActionCosts& costs, int number)
      : costs_(costs),
        number_(number),
        cohort_(costs.cohorts_.all[number]),
        worker_(costs.scenario_.workers[cohort_.ranks.front()]),
        card_(*worker_.card) {}

  const Worker& worker() const { return worker_; }

  void kernel(const Work& work, double part = 1) {
    const double seconds =
        part * kernel_seconds(work, card_, costs_.scenario_.plan.dtype, costs_.cluster_.software);
    take(Spent::compute, seconds);
    use_card(kCompute, seconds);
    use_card(kMemory, part * work.bytes / card_.memory_rate);
    use_cores(card_.threads * seconds);
  }

  void traffic(const Traffic& traffic, Way way, const Crowd& crowd, double least_seconds = 0,
               const Overlap& overlap = {}) {
    const LinkSeconds seconds = link_seconds(traffic, crowd, worker_, costs_.cluster_);
    const bool is_remote = std::max(seconds.network, seconds.uplink) > seconds.link;
    take(is_remote ? Spent::network : Spent::links,
         std::max(seconds.total(), least_seconds) - overlap.hidden_seconds);
    take(Spent::compute, overlap.hidden_seconds);
    take(Spent::contention, overlap.contention_seconds);
    use_card(kCompute, overlap.hidden_seconds);
    for (const int inward : {0, 1}) {
      if (way == (inward != 0 ? Way::out : Way::in)) continue;
      use_card(kLink + inward, seconds.link);
      use_card(kPcie + inward, seconds.pcie);
      use_nodes(kNetwork + inward, seconds.network / crowd.on_node);
      use(costs_.site_resources_.at(worker_.site) + inward,
          seconds.uplink * (static_cast<double>(cohort_.crowd().in_site) / crowd.in_site));
    }
    // A CPU's rate is that of sending and receiving at once.
    const double part = way == Way::both ? 1 : 0.5;
    const double bytes = traffic.link_bytes + traffic.network_bytes;
    use_cores(part * seconds.cores + card_.threads * seconds.kernels);
    use_card(kCompute, seconds.kernels);
    use_card(kMemory, 2 * part * bytes / card_.memory_rate);
    if (!card_.is_cpu()) use_card(kCompute, part * compute_seconds_of(traffic, card_));
  }

  void collective(Work::Kind kind, double bytes, double least_shard, const UnitPeers::Group& group,
                  const Overlap& overlap = {}) {
    traffic(traffic_of(kind, bytes, least_shard, group.reach, worker_, costs_.cluster_), Way::both,
            group.crowd, 0, overlap);
  }

  void copy(const Touched& on_device) {
    if (card_.is_cpu()) return on_host(2 * on_device.all(), 1);
    const double seconds = on_device.all() / card_.pcie_rate;
    take(Spent::pcie, card_.launch_seconds + seconds);
    use_card(kPcie + (on_device.written > 0 ? 1 : 0), seconds);
    use_card(kMemory, on_device.all() / card_.memory_rate);
    use_nodes(kHostMemory, on_device.all() / worker_.group->host_rate);
  }

  void on_host(double bytes, int threads) {
    const double share = bytes / worker_.group->host_rate;
    const double seconds = card_.is_cpu() ? bytes / card_.memory_rate : share * cohort_.crowd().on_node;
    take(Spent::host, seconds);
    use_nodes(kHostMemory, share);
    use_cores(threads * seconds);
  }

  void on_disk(const Touched& bytes) {
    const Disk& disk = worker_.group->nvme;
    const double share = disk.read_rate > 0 ? bytes.read / disk.read_rate + bytes.written / disk.write_rate
                                            : bytes.all() / kRateOfNoDisk;
    take(Spent::disk, share * cohort_.crowd().on_node);
    use_nodes(kDisk, share);
    use_nodes(kHostMemory, bytes.all() / worker_.group->host_rate);
    use_cores(bytes.all() / card_.memory_rate);  // for checksums
  }

  // A trainer without overlap computes nothing meanwhile.
  void hold_compute(double share) {
    if (!costs_.cluster_.software.overlap) demand.blocks[number_ * kOfCard + kCompute] = share;
  }

  Demand demand;

 private:
  void take(Spent what, double seconds) {
    demand.seconds += seconds;
    demand.spending.on(what) += seconds;
  }

  void use(int resource, double seconds) {
    if (seconds > 0) demand.busy[resource] += seconds;
  }

  void use_card(int resource, double seconds) { use(number_ * kOfCard + resource, seconds); }

  // `seconds` are those of each rank.
  void use_nodes(int resource, double seconds) {
    if (seconds == 0) return;
    for (const auto& [node, first] : costs_.node_resources_) {
      if (const auto found = cohort_.on_node.find(node); found != cohort_.on_node.end())
        use(first + resource, seconds * found->second);
    }
  }

  void use_cores(double core_seconds) {
    if (card_.is_cpu()) use_nodes(kCores, core_seconds / cores_of(*worker_.group));
  }

  const ActionCosts& costs_;
  int number_;
  const Cohort& cohort_;
  const Worker& worker_;
  const Card& card_;
};

ActionCosts::ActionCosts(const Scenario& scenario, const Cluster& cluster, const Cohorts& cohorts)
    : scenario_(scenario),
      cluster_(cluster),
      cohorts_(cohorts),
      resource_count_(static_cast<int>(cohorts.all.size()) * kOfCard) {
  for (const Cohort& cohort : cohorts.all) {
    const Worker& worker = scenario.workers[cohort.ranks.front()];
    if (node_resources_.try_emplace(cohort.home, resource_count_).second) resource_count_ += kOfNode;
    if (site_resources_.try_emplace(worker.site, resource_count_).second) resource_count_ += 2;
  }
}

Demand ActionCosts::of_action(int cohort, const Program& program, const Action& action,
                              const Action* partner) const {
  if (action.runs_unit()) return of_unit(cohort, action, partner);
  if (action.process_group) return of_collective(cohort, program, action);

  Builder builder(*this, cohort);
  const Touched device = touched_in(Tier::device, program, action),
                host = touched_in(Tier::host, program, action);
  const Touched disk = touched_in(Tier::nvme, program, action);
  if (disk.all() > 0) {
    builder.on_disk(disk);
  } else if (action.kind == ActionKind::clear_gaps) {
    builder.kernel({});
  } else if (action.stream == StreamKind::compute || host.all() == 0) {
    builder.kernel({.bytes = device.all() + host.all()});
  } else if (device.all() > 0) {
    builder.copy(device);
  } else {
    builder.on_host(host.all(), builder.worker().card->threads);
  }
  return builder.demand;
}

// The part of a kernel that runs during a collective counts with that collective.
Demand ActionCosts::of_unit(int cohort, const Action& action, const Action* partner) const {
  Builder builder(*this, cohort);
  const Cohort& own = cohorts_.all[cohort];
  const auto calls_in = [&](const Action& each) -> const std::vector<Work>& {
    return calls_of(scenario_.work(own.stage, own.replica, cohorts_.sizes[each.micro_batch]).of(each.unit),
                    each);
  };
  const std::vector<Work>&calls = calls_in(action), &others = partner == nullptr ? calls : calls_in(*partner);
  const bool is_on_side = action.kind == ActionKind::backward_weights;
  const UnitPeers peers = {{own.reach[static_cast<int>(ProcessGroup::tensor)], own.crowd()},
                           {own.reach[static_cast<int>(ProcessGroup::expert)], own.stage_crowd}};
  const std::vector<Overlap> overlaps = overlaps_of(is_on_side ? others : calls, is_on_side ? calls : others,
                                                    peers, builder.worker(), cluster_, scenario_.plan.dtype);
  const auto overlap_at = [&](int number) {
    return number >= 0 && number < std::ssize(overlaps) ? overlaps[number] : Overlap();
  };
  int collectives = 0;
  for (const Work& work : calls) {
    if (work.is_collective()) {
      const UnitPeers::Group& group = peers.along(work.axis);
      builder.collective(work.kind, work.bytes, 1.0 / group.reach.members, group, overlap_at(collectives++));
    } else {
      const Overlap overlap = overlap_at(work.beside);
      builder.kernel(work,
                     overlap.covered_seconds > 0 ? 1 - overlap.covered_seconds / overlap.kernel_seconds : 1);
    }
  }
  builder.demand.has_collectives = collectives > 0;
  return builder.demand;
}

Demand ActionCosts::of_collective(int cohort, const Program& program, const Action& action) const {
  const Cohort& own = cohorts_.all[cohort];
  const Reach& reach = own.reach[static_cast<int>(*action.process_group)];
  const Work::Kind kind = action.kind == ActionKind::gather ? Work::Kind::all_gather
                          : action.scatters()               ? Work::Kind::reduce_scatter
                                                            : Work::Kind::all_reduce;
  double bytes = 0;
  for (const Binding& binding : action.bindings) {
    if (action.kind != ActionKind::fence && binding.role != Role::scratch)
      bytes = std::max<double>(bytes, program.bytes_of(binding));
  }

  double least_shard = 1.0 / reach.members;
  if (action.kind == ActionKind::gather || action.scatters()) {
    const Stage& stage = scenario_.plan.layout.stages[own.stage];
    const Places places = places_of(*action.process_group, stage, own.replica * stage.tensor);
    double all = 0, least = HUGE_VAL;
    for (int sharer = 0; sharer < places.count; ++sharer) {
      const auto share =
          static_cast<double>(stage.state_shares[places.at(sharer) % (stage.shard_group * stage.tensor)]);
      all += share;
      least = std::min(least, share);
    }
    if (all > 0) least_shard = least / all;
  }
  Builder builder(*this, cohort);
  if (action.is_compressed()) {
    const double rounds =
        std::ceil(bytes / static_cast<double>(program.bytes_of(*action.find(Role::scratch))));
    builder.traffic(compressed_traffic_of(kind, scenario_.plan.transport, bytes, least_shard, rounds, reach,
                                          builder.worker(), cluster_),
                    Way::both, own.crowd());
  } else {
    builder.collective(kind, bytes, least_shard, {reach, own.crowd()});
  }
  builder.hold_compute(1);
  return builder.demand;
}

Demand ActionCosts::of_message(int cohort, double bytes, bool is_activation, int peer, bool sends,
                               size_t messages) const {
  Builder builder(*this, cohort);
  const Layout& layout = scenario_.plan.layout;
  if (!cluster_.software.overlap && !layout.splits_sequence && is_activation)
    bytes /= layout.stages[cohorts_.all[cohort].stage].tensor;
  // The peer is that of the cohort's first rank. A message is no faster than its far end.
  const Worker &own = builder.worker(), &far = scenario_.workers[peer];
  const Crowd far_crowd = cohorts_.all[cohorts_.of_rank[peer]].crowd();
  const double far_seconds =
      link_seconds(traffic_of(bytes, far, own, cluster_), far_crowd, far, cluster_).total();
  builder.traffic(traffic_of(bytes, own, far, cluster_), sends ? Way::out : Way::in,
                  cohorts_.all[cohort].crowd(), far_seconds);
  builder.hold_compute(1.0 / static_cast<double>(messages));
  return builder.demand;
}

}  // namespace strata::planner
