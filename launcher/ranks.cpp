#include "launcher/ranks.h"

#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>

#include "core/error.h"
#include "engine/job/scalars.h"

namespace strata {
namespace {

std::optional<int64_t> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? parse_whole(text) : std::nullopt;
}

// The variable that counts the ranks started with this one, or null.
const char* find_rank_count() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (number_in(variable)) return variable;
  }
  // A batch script sees its allocation's SLURM_NTASKS too, but is in no ordinary step. Special steps have ids
  // just below 2^32.
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  const std::optional<int64_t> step = number_in("SLURM_STEP_ID");
  if (step && *step >= 0 && *step < kFirstSpecialStep) return "SLURM_NTASKS";
  return number_in("LOCAL_RANK") ? "WORLD_SIZE" : nullptr;
}

}  // namespace

void require_single_rank(Reporter& reporter) {
  const char* variable = find_rank_count();
  const int64_t ranks = variable != nullptr ? number_in(variable).value_or(1) : 1;
  if (ranks > 1) {
    throw InputError(
        "Strata was started as one of {} ranks ({}), but this version runs in one process, which uses "
        "all cores. Start it once, without mpirun or with srun -n 1.",
        ranks, variable);
  }
  cpu_set_t usable;
  if (number_in("OMPI_MCA_orte_bound_at_launch") == 1 &&
      ::sched_getaffinity(0, sizeof usable, &usable) == 0 &&
      CPU_COUNT(&usable) < ::sysconf(_SC_NPROCESSORS_ONLN)) {
    reporter.notice(
        fmt::format("mpirun has tied this process to {} of {} CPUs. Pass --bind-to none to use them all.",
                    CPU_COUNT(&usable), ::sysconf(_SC_NPROCESSORS_ONLN)));
  }
}

}  // namespace strata
