#pragma once

// What to tell Open MPI's mpirun, and what it tells.

#include "core/vitals.h"
#include "launcher/launch/hosts.h"

namespace strata::launcher::launch {

// The command that runs `program` on every slot of the hosts, with ranks in their order.
std::vector<std::string> mpirun_command(const std::vector<Host>& hosts,
                                        const std::vector<std::string>& program);

// Those on which mpirun cannot start a program within this time.
std::vector<std::string> find_unreachable(const std::vector<Host>& hosts, double seconds);

// Throws an InputError if mpirun fails to start a program on this host within this time, as another MPI's
// does.
void check_mpirun(double seconds);

// Why a job that recorded no failure has ended, from the end of its standard error.
Failure read_failure(const std::string& errors, int status);

}  // namespace strata::launcher::launch
