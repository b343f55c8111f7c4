#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include "core/ranks.h"

namespace strata::engine {

using CpuSet = std::bitset<4096>;

// The compute threads of a rank that may run on `own`, beside the ranks of its host, itself included, that
// may run on `all`. Together they stay within the container's `quota` of cores.
int fair_threads(const CpuSet& own, const std::vector<CpuSet>& all, std::optional<int> quota);

// That count for this rank. Gives a notice if mpirun has kept the host's ranks from CPUs that it may use
// itself. All ranks call this.
int share_cores(Ranks& ranks, bool bound_by_mpirun);

}  // namespace strata::engine
