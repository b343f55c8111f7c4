#pragma once

// What Linux lets this process use. `root` is "/" except in tests.

#include <filesystem>
#include <optional>

#include "core/cpu/cpu_device.h"

namespace strata::cpu {

// The tightest CPU quota of the process's control groups, in cores, rounded up.
std::optional<int> core_quota(const std::filesystem::path& root);

HostMemory memory_within_limits(const std::filesystem::path& root);

}  // namespace strata::cpu
