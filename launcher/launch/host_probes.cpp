#include "launcher/launch/host_probes.h"

#include "launcher/launch/mpirun.h"

namespace strata::launcher::launch {

void HostProbes::poll(double now) {
  probes_.remove_if([&](Probe& probe) {
    if (probe.mpirun.status() == 0) pool_.note_answer(probe.host);
    return probe.mpirun.status() || now >= probe.deadline;
  });
  for (const std::string& host : pool_.take_due(now, seconds_))
    probes_.emplace_back(host, now + seconds_, mpirun_command({{host, 1}}, program_));
}

}  // namespace strata::launcher::launch
