#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace strata::engine {

// What compute can be kept waiting by.
enum class WaitCause : uint8_t {
  link,  // copies between the host and the device, and updates on the device of what they bring
  disk,
  host_update,
  ranks,  // transfers between stages, and collectives on state
  checkpoint,
};
constexpr int kWaitCauseCount = 5;
constexpr std::string_view kWaitCauseNames[kWaitCauseCount] = {"link", "disk", "host_update", "ranks",
                                                               "checkpoint"};

using WaitSeconds = std::array<double, kWaitCauseCount>;

}  // namespace strata::engine
