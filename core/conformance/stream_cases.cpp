// What core/device.h promises of arenas, copies, streams and events.

#include <algorithm>
#include <memory>

#include "core/conformance/conformance.h"
#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

constexpr int64_t kBytes = (int64_t{1} << 18) + 3;

void require(bool condition, const char* fault) {
  if (!condition) throw Error("{}", fault);
}

// Random bytes on the host, two buffers on the device, a cleared one on the host, and streams.
class Route {
 public:
  explicit Route(Device& device)
      : source(allocate(device, Tier::host)),
        first(allocate(device, Tier::device)),
        second(allocate(device, Tier::device)),
        result(allocate(device, Tier::host)),
        upload(device.create_stream(StreamKind::upload)),
        compute(device.create_stream(StreamKind::compute)),
        download(device.create_stream(StreamKind::download)) {
    refill(0);
  }

  void refill(uint64_t key) const {
    for (int64_t i = 0; i < kBytes; ++i) source[i] = static_cast<std::byte>(random_bits(key, i));
    std::fill_n(result, kBytes, std::byte{0});
  }
  bool arrived() const { return std::equal(source, source + kBytes, result); }

 private:
  std::byte* allocate(Device& device, Tier tier) {
    return arenas_.emplace_back(device.allocate(tier, kBytes))->bytes().data();
  }

  std::vector<std::unique_ptr<Arena>> arenas_;  // first, so that they outlive the streams

 public:
  std::byte *source, *first, *second, *result;
  std::unique_ptr<Stream> upload, compute, download;
};

void arenas_are_aligned(Device& device) {
  for (const Tier tier : {Tier::device, Tier::host}) {
    for (const int64_t bytes : {1, 4096, 70001}) {
      const auto small = device.allocate(tier, 1);
      const auto arena = device.allocate(tier, bytes);
      require(std::ssize(arena->bytes()) >= bytes, "An arena is smaller than was asked.");
      require(reinterpret_cast<uintptr_t>(arena->bytes().data()) % 4096 == 0,
              "An arena is not 4 KiB-aligned.");
    }
  }
}

void copies_keep_their_order(Device& device) {
  const Route route(device);
  route.compute->copy(route.source, route.first, kBytes);
  route.compute->copy(route.first, route.second, kBytes);
  route.compute->copy(route.second, route.result, kBytes);
  route.compute->synchronize();
  require(route.arrived(), "Bytes copied to the device, within it and back have changed.");
}

void copies_are_exact(Device& device) {
  const Route route(device);
  route.compute->copy(route.source + 1, route.first + 3, 1001);
  route.compute->copy(route.source, route.first + 5, 0);
  route.compute->copy(route.first + 3, route.result + 7, 1001);
  route.compute->synchronize();
  require(std::equal(route.source + 1, route.source + 1002, route.result + 7), "A misaligned copy is wrong.");
  require(route.result[6] == std::byte{0} && route.result[1008] == std::byte{0}, "A copy wrote too much.");
}

// One event serves twice a round, so each wait must bind to the record that came just before it.
void events_order_streams(Device& device) {
  const auto event = device.create_event(Timing::untimed);
  const Route route(device);
  for (uint64_t round = 1; round <= 8; ++round) {
    route.refill(round);
    route.upload->copy(route.source, route.first, kBytes);
    route.upload->record(*event);
    route.compute->wait(*event);
    route.compute->copy(route.first, route.second, kBytes);
    route.compute->record(*event);
    route.download->wait(*event);
    route.download->copy(route.second, route.result, kBytes);
    route.download->record(*event);
    event->synchronize();
    require(route.arrived(), "A stream ran ahead of an event that it was to wait for.");
  }
}

void unrecorded_events_are_reached(Device& device) {
  const auto event = device.create_event(Timing::untimed);
  const Route route(device);
  event->synchronize();
  route.compute->wait(*event);
  route.compute->copy(route.source, route.first, kBytes);
  route.compute->copy(route.first, route.result, kBytes);
  route.compute->synchronize();
  require(route.arrived(), "Work behind an event that was never recorded did not run.");
}

void destructors_wait(Device& device) {
  Route route(device);
  route.compute->copy(route.source, route.first, kBytes);
  route.compute->copy(route.first, route.result, kBytes);
  route.compute.reset();
  require(route.arrived(), "A stream was destroyed before its work was done.");
}

void time_runs_forward(Device& device) {
  const auto start = device.create_event(Timing::timed);
  const auto end = device.create_event(Timing::timed);
  const Route route(device);
  route.upload->record(*start);
  route.upload->copy(route.source, route.first, kBytes);
  route.upload->record(*end);
  end->synchronize();
  require(end->seconds_since(*start) >= 0, "A later event has an earlier time.");
}

}  // namespace

std::vector<Case> stream_cases() {
  return {{"stream_arenas_are_aligned", Remedy::none, arenas_are_aligned},
          {"stream_copies_keep_their_order", Remedy::none, copies_keep_their_order},
          {"stream_copies_are_exact", Remedy::none, copies_are_exact},
          {"stream_events_order_streams", Remedy::none, events_order_streams},
          {"stream_unrecorded_events_are_reached", Remedy::none, unrecorded_events_are_reached},
          {"stream_destructors_wait", Remedy::none, destructors_wait},
          {"stream_time_runs_forward", Remedy::none, time_runs_forward}};
}

}  // namespace strata::conformance
