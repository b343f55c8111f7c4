#pragma once

#include <string>
#include <vector>

#include "core/rank_group.h"
#include "parallel/program.h"

namespace strata::engine {

// The text of memory.json: what each rank's programs keep in each tier. All ranks call this, and the first
// gets it.
std::string gather_memory_record(const std::vector<Program>& programs, RankGroup& ranks);

}  // namespace strata::engine
