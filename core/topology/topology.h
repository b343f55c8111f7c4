#pragma once

// The host's NUMA nodes and caches, as hwloc sees them. HWLOC_XMLFILE or HWLOC_SYNTHETIC shows it another
// host.

#include <cstdint>
#include <memory>
#include <string>

#include "core/reporter.h"

namespace strata {

// All the last-level caches of the CPUs that the calling thread may run on, or 0 if the system does not tell.
int64_t last_level_cache_bytes();

// While it lives, the calling thread and the threads that it starts run on the CPUs of a GPU's NUMA node, and
// take their memory from that node. Memory comes from other nodes once that one is full.
//
// It overrides no binding of CPUs or memory that a launcher has made, and stays within the control group.
// It does nothing on a host of one node, or if the GPU's node is unknown.
class NumaBinding {
 public:
  // The threads stay free if the node has fewer than `least_cpus` for them.
  NumaBinding(const std::string& pci_address, int64_t least_cpus, Reporter& reporter);
  NumaBinding(const NumaBinding&) = delete;
  NumaBinding& operator=(const NumaBinding&) = delete;
  ~NumaBinding();  // on the same thread

  bool binds_threads() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace strata
