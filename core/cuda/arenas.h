#pragma once

#include <cstdint>
#include <memory>

#include "core/device.h"

namespace strata::cuda {

// On the current GPU.
std::unique_ptr<Arena> allocate_device_arena(int64_t bytes);

// Pins `bytes`, rounded up to a page and no further. The pages are ordinary memory, so they also serve direct
// disk I/O.
std::unique_ptr<Arena> allocate_pinned_arena(int64_t bytes);

}  // namespace strata::cuda
