#pragma once

// Each program that runs the suite defines these.

#include <memory>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/rank_group.h"

namespace strata {

// The one name that the suite's tests carry in this program.
std::vector<std::string> back_end_names();

// Null if this machine has no such device.
std::unique_ptr<Device> open_device_under_test();

RankGroup& ranks_under_test();

}  // namespace strata
