#pragma once

#include <cstdint>
#include <string_view>

namespace strata {

// Where bytes live, fastest first. A Device hands out the first two; its host memory is page-aligned and
// ready for asynchronous copies.
enum class Tier : uint8_t { device, host, nvme };
constexpr int kTierCount = 3;

constexpr std::string_view name_of(Tier tier) {
  return tier == Tier::device ? "device" : tier == Tier::host ? "host" : "nvme";
}

// Work on different streams may overlap. Each kind of traffic has its own, so that none queues behind
// another.
enum class StreamKind : uint8_t {
  // Queues of the device.
  compute,
  upload,  // of micro-batches and activations
  download,
  communication,  // collectives on state
  exchange,       // what passes between pipeline stages
  state_upload,
  state_download,
  device_update,  // of state that lives elsewhere
  gather,         // of weights, where they must not queue behind reductions
  side_compute,   // kernels that run while `compute` is in a tensor-parallel collective

  // No queue: the thread that issues the others' work.
  host,

  // Threads of the host.
  host_update,
  state_read,  // of weights and gradients
  state_write,
  optimizer_read,
  optimizer_write,
  activation_read,
  activation_write,
  snapshot,
};
constexpr int kStreamCount = static_cast<int>(StreamKind::snapshot) + 1;

constexpr bool is_device_queue(StreamKind kind) {
  return kind < StreamKind::host;
}
constexpr bool is_host_thread(StreamKind kind) {
  return kind > StreamKind::host;
}

}  // namespace strata
