#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "core/io/system_calls.h"

namespace strata::offload {

// A store goes round its folders in stripes of this size, so each holds an equal share.
constexpr int64_t kStripeBytes = int64_t{1} << 20;

// The number of the file system that the folder is on, or would be made on.
uint64_t file_system_of(const std::filesystem::path& folder);

// The size of each of `files` files that hold a store of `bytes`.
int64_t share_bytes(int64_t bytes, int64_t files);

// The most bytes that a store striped over `folders` could take now. They may share a file system, and need
// not exist yet. Creates nothing.
int64_t room_in(const std::vector<std::filesystem::path>& folders, SystemCalls* calls = nullptr);

}  // namespace strata::offload
