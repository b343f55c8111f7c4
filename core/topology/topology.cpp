#include "core/topology/topology.h"

#include <fmt/core.h>
#include <hwloc.h>

namespace strata {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap new_bitmap() {
  return {hwloc_bitmap_alloc(), hwloc_bitmap_free};
}

// Null if the system does not tell. It has only the CPUs and the nodes that the control group allows.
Topology load_topology(hwloc_type_filter_e pci_devices) {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) return {nullptr, hwloc_topology_destroy};
  Topology topology(handle, hwloc_topology_destroy);
  // Linux tells all that is needed. These two would visit each CPU, and look up each device's name.
  for (const char* component : {"x86", "pci"})
    hwloc_topology_set_components(handle, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  hwloc_topology_set_type_filter(handle, HWLOC_OBJ_PCI_DEVICE, pci_devices);
  if (hwloc_topology_load(handle) != 0) topology.reset();
  return topology;
}

Bitmap cpus_of_thread(hwloc_topology_t topology) {
  Bitmap cpus = new_bitmap();
  if (hwloc_get_cpubind(topology, cpus.get(), HWLOC_CPUBIND_THREAD) != 0)
    hwloc_bitmap_copy(cpus.get(), hwloc_topology_get_allowed_cpuset(topology));
  return cpus;
}

// As numactl sets one. Where the system does not tell, it will not take a policy either.
bool has_memory_policy(hwloc_topology_t topology) {
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  return hwloc_get_membind(topology, new_bitmap().get(), &policy, HWLOC_MEMBIND_THREAD) != 0 ||
         (policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH);
}

// Without HWLOC_MEMBIND_STRICT, Linux only prefers these nodes: it turns to others before it swaps or kills.
bool set_memory_policy(hwloc_topology_t topology, hwloc_const_nodeset_t nodes,
                       hwloc_membind_policy_t policy) {
  return hwloc_set_membind(topology, nodes, policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0;
}

// Such as "0-15,64-79".
std::string list_of_bits(hwloc_const_bitmap_t bits) {
  char text[256] = {};
  hwloc_bitmap_list_snprintf(text, sizeof text, bits);
  return text;
}

}  // namespace

int64_t last_level_cache_bytes() {
  const Topology topology = load_topology(HWLOC_TYPE_FILTER_KEEP_NONE);
  if (!topology) return 0;
  const Bitmap own = cpus_of_thread(topology.get());
  for (const hwloc_obj_type_t level : {HWLOC_OBJ_L4CACHE, HWLOC_OBJ_L3CACHE, HWLOC_OBJ_L2CACHE}) {
    int64_t bytes = 0;
    for (hwloc_obj_t cache = hwloc_get_obj_by_type(topology.get(), level, 0); cache != nullptr;
         cache = cache->next_cousin) {
      if (hwloc_bitmap_intersects(cache->cpuset, own.get()) != 0)
        bytes += static_cast<int64_t>(cache->attr->cache.size);
    }
    if (bytes > 0) return bytes;
  }
  return 0;
}

struct NumaBinding::State {
  Topology topology = load_topology(HWLOC_TYPE_FILTER_KEEP_ALL);
  Bitmap earlier_cpus = new_bitmap();
  bool binds_threads = false, binds_memory = false;
};

NumaBinding::NumaBinding(const std::string& pci_address, int64_t least_cpus, Reporter& reporter)
    : state_(std::make_unique<State>()) {
  hwloc_topology_t topology = state_->topology.get();
  hwloc_obj_t gpu =
      topology == nullptr ? nullptr : hwloc_get_pcidev_by_busidstring(topology, pci_address.c_str());
  if (gpu == nullptr) return;
  const hwloc_obj* home = hwloc_get_non_io_ancestor_obj(topology, gpu);
  const hwloc_const_cpuset_t allowed = hwloc_topology_get_allowed_cpuset(topology);
  if (hwloc_bitmap_isincluded(hwloc_topology_get_allowed_nodeset(topology), home->nodeset) != 0) return;

  state_->earlier_cpus = cpus_of_thread(topology);
  const hwloc_const_cpuset_t own = state_->earlier_cpus.get();
  if (hwloc_bitmap_intersects(own, home->cpuset) == 0) {
    reporter.notice(
        "A rank is confined to CPUs of another NUMA node than its GPU's, which slows copies between them. "
        "Start it with mpirun --bind-to none, or ask the scheduler for CPUs near the GPU.");
    return;
  }
  // A control group may have only a few of its CPUs on this node, and all its ranks would crowd onto those.
  const int near = hwloc_bitmap_weight(home->cpuset);
  const bool has_enough =
      near >= least_cpus &&
      2 * near * hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) >= hwloc_bitmap_weight(allowed);
  const bool is_unbound = hwloc_bitmap_isincluded(allowed, own) != 0;
  state_->binds_threads =
      is_unbound && has_enough && hwloc_set_cpubind(topology, home->cpuset, HWLOC_CPUBIND_THREAD) == 0;
  state_->binds_memory =
      !has_memory_policy(topology) && set_memory_policy(topology, home->nodeset, HWLOC_MEMBIND_BIND);
  reporter.fact("numa",
                fmt::format("the GPU is on node {}; threads run on CPUs {}; memory {}",
                            list_of_bits(home->nodeset), list_of_bits(cpus_of_thread(topology).get()),
                            state_->binds_memory ? "comes from that node first" : "keeps its policy"));
}

NumaBinding::~NumaBinding() {
  hwloc_topology_t topology = state_->topology.get();
  if (state_->binds_threads) hwloc_set_cpubind(topology, state_->earlier_cpus.get(), HWLOC_CPUBIND_THREAD);
  if (state_->binds_memory)
    set_memory_policy(topology, hwloc_topology_get_topology_nodeset(topology), HWLOC_MEMBIND_DEFAULT);
}

bool NumaBinding::binds_threads() const {
  return state_->binds_threads;
}

}  // namespace strata
