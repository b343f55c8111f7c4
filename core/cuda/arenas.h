#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/device.h"

namespace strata::cuda {

// On the current GPU.
std::unique_ptr<Arena> allocate_device_arena(int64_t bytes);

// Host memory is pinned in pieces, since the driver refuses 512 GiB in one call, and often less on a busy
// host. A piece ends at each address that is a multiple of 1 GiB. No copy may span two of them.
int64_t bytes_to_piece_border(const std::byte* address);

// Hears when the system refuses to pin some or all of an arena of `bytes`. The arena still serves, but copies
// of those pieces hold up the thread that queues them.
using NotPinned = std::function<void(int64_t bytes, const char* cause)>;

// Pins `bytes`, rounded up to a page and no further. The pages are ordinary memory, so they also serve direct
// disk I/O.
std::unique_ptr<Arena> allocate_pinned_arena(int64_t bytes, const NotPinned& not_pinned);

// Pins the caller's pages for as long as the arena lives.
std::unique_ptr<Arena> pin_pages(std::span<std::byte> pages, const NotPinned& not_pinned);

}  // namespace strata::cuda
