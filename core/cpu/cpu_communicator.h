#pragma once

#include <memory>

#include "core/communicator.h"

namespace strata::cpu {

// Collectives on host memory, made of a group's transfers. Each value is reduced by one rank, in order of
// rank, so its bits depend neither on timing nor on the shares. Each rank sends what a ring would.
std::unique_ptr<Communicator> open_cpu_communicator(std::unique_ptr<RankGroup> group);

}  // namespace strata::cpu
