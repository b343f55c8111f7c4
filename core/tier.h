#pragma once

#include <cstdint>

namespace strata {

// Where bytes live. Host memory that a Device hands out is page-aligned and ready for asynchronous copies.
enum class Tier : uint8_t { device, host };
constexpr int kTierCount = 2;

// Work on different streams may overlap. `host` is no queue: it is the thread that issues the others' work.
// Collectives on state use `communication`, and what passes between pipeline stages `exchange`.
enum class StreamKind : uint8_t { compute, upload, download, communication, exchange, host };
constexpr int kStreamCount = 6;

}  // namespace strata
