#include "engine/setup/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/cpu/cpu_device.h"
#include "core/cpu/host.h"

namespace strata::engine {
namespace {

// Empty if the system does not tell.
CpuSet cpus_of(pid_t process) {
  std::array<cpu_set_t, CpuSet().size() / CPU_SETSIZE> mask{};
  CpuSet cpus;
  if (::sched_getaffinity(process, sizeof mask, mask.data()) != 0) return cpus;
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) cpus[cpu] = CPU_ISSET_S(cpu, sizeof mask, mask.data());
  return cpus;
}

}  // namespace

int fair_threads(const CpuSet& own, const std::vector<CpuSet>& all, std::optional<int> quota) {
  const auto overlapping =
      std::ranges::count_if(all, [&](const CpuSet& other) { return (own & other).any(); });
  const int64_t share = static_cast<int64_t>(own.count()) / std::max<int64_t>(overlapping, 1);
  return static_cast<int>(std::max<int64_t>(quota ? std::min(share, *quota / std::ssize(all)) : share, 1));
}

int share_cores(Ranks& ranks, bool bound_by_mpirun) {
  std::vector<CpuSet> here;
  CpuSet used;
  for (const std::string& theirs : ranks.host_group().all_gather(to_message(cpus_of(0))))
    used |= here.emplace_back(from_message<CpuSet>(theirs));
  if (used.none()) return std::max(1, usable_cores() / static_cast<int>(here.size()));

  // The parent is mpirun or its daemon, which has all that the scheduler allows.
  if (const size_t allowed = cpus_of(::getppid()).count(); bound_by_mpirun && used.count() < allowed) {
    ranks.reporter().notice(fmt::format(
        "mpirun has tied this host's ranks to {} of {} CPUs. Pass --bind-to none to use them all.",
        used.count(), allowed));
  }
  return fair_threads(here[ranks.host_group().rank()], here, cpu::core_quota("/"));
}

}  // namespace strata::engine
