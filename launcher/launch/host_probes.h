#pragma once

#include <list>

#include "launcher/launch/child.h"
#include "launcher/launch/host_pool.h"

namespace strata::launcher::launch {

// Tries a pool's dropped hosts while the job runs.
class HostProbes {
 public:
  // A host answers if `program` succeeds there within `seconds`. Keeps a reference to `pool`.
  HostProbes(HostPool& pool, std::vector<std::string> program, double seconds)
      : pool_(pool), program_(std::move(program)), seconds_(seconds) {}

  // Tells the pool of answers, and starts the probes that are due. It does not wait.
  void poll(double now);

 private:
  struct Probe {
    Probe(std::string host, double deadline, const std::vector<std::string>& command)
        : host(std::move(host)), deadline(deadline), mpirun(command) {}

    std::string host;
    double deadline;
    Child mpirun;
  };

  HostPool& pool_;
  std::vector<std::string> program_;
  double seconds_;
  std::list<Probe> probes_;
};

}  // namespace strata::launcher::launch
