#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/ops.h"
#include "core/tier.h"

namespace strata {

class Communicator;
class RankGroup;

// One allocation: 4 KiB-aligned, with undefined contents. Free it only once no stream uses it.
class Arena {
 public:
  // `release` gives the memory back, and does not throw.
  Arena(std::span<std::byte> bytes, std::function<void()> release)
      : bytes_(bytes), release_(std::move(release)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { release_(); }

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  std::function<void()> release_;
};

// A point in a stream. Waiting binds to the latest record at the time of the call; an event that was never
// recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;

  // Sleeps until the point is reached. Throws the Error of any stream of the device that has failed.
  virtual void synchronize() = 0;

  // Both events are timed, and reached.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// A first-in, first-out queue of work, fed by one thread. Every call but `synchronize` returns once the work
// is queued: keep its memory alive and unchanged until the stream has passed that point.
class Stream {
 public:
  virtual ~Stream() = default;

  // Compute streams only, unless the op says otherwise. Operands lie in the device tier.
  virtual void launch(const Op& op) = 0;

  // Launches two ops, of which the second reads the first's result: a product and its activation, a head's
  // norm and RoPE, or LoRA's two products, in either direction; a GroupedLinear and what reads it; or a
  // kernel and the RowMaxima of its result. A back end may do both in one kernel.
  // Backward it then leaves that result unwritten, unless it is LoRA's or RowMaxima reads it.
  virtual void launch_pair(const Op& first, const Op& second) {
    launch(first);
    launch(second);
  }

  // The same for a product and its activation, with the adapters' term as the product's only addend. Columns
  // of the result that have no adapter hold zeros beforehand.
  virtual void launch_adapted_pair(const Op& product, const ops::LoraExpand& adapters, const Op& activation) {
    Op sum = product;
    if (auto* forward = std::get_if<ops::Linear>(&sum)) {
      forward->residual = forward->y;
    } else {
      std::get<ops::LinearBackwardInput>(sum).accumulate = true;
    }
    launch(adapters);
    launch(sum);
    launch(activation);
  }

  // Whether that can be one kernel. If not, the LoraExpand does better in a pair with its LoraShrink.
  virtual bool fuses_adapted_pairs() const { return false; }

  // Device memory that later launches may overwrite, of at least Device::scratch_bytes for each of them.
  virtual void set_scratch(std::span<std::byte> scratch) = 0;

  // Both ends lie in arenas of this device, in any tier.
  virtual void copy(const std::byte* from, std::byte* to, int64_t bytes) = 0;

  virtual void record(Event& event) = 0;
  virtual void wait(const Event& event) = 0;

  // Sleeps until the queue is empty. Throws the Error of any stream of the device that has failed.
  virtual void synchronize() = 0;
};

struct DeviceInfo {
  std::string kind;         // as the job's `device` key spells it: cpu, cuda or cuda-emulated
  std::string description;  // for people: "NVIDIA H100 80GB HBM3", "CPU, 8 threads, AVX2"
  int64_t total_bytes = 0;  // of the device tier
  int64_t free_bytes = 0;   // of the device tier, when the device was opened
  bool shares_host_memory = false;
  bool has_bf16 = false;    // instructions for it. bf16 works without them too, but no faster than fp32
  std::string pci_address;  // of a GPU, such as 0000:3b:00.0
  bool has_fp8 = true;      // it takes ops::Fp8Product. A CPU does, no faster than bf16
};

enum class Timing : uint8_t { untimed, timed };

// Arenas, streams, events and communicators must not outlive their device.
// A stream's destructor waits for its work.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t free_bytes() const { return info().free_bytes; }  // now, if the device tier is its own
  virtual std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) = 0;

  // Makes whole pages that the caller has mapped, and keeps mapped, an arena of the host tier.
  virtual std::unique_ptr<Arena> adopt(std::span<std::byte> pages) = 0;

  virtual std::unique_ptr<Stream> create_stream(StreamKind kind) = 0;
  virtual std::unique_ptr<Event> create_event(Timing timing) = 0;

  // Enough scratch for `op`, for the same op on fewer tokens, and for any documents within its max_length.
  // Reads shapes, strides and dtypes only; the pointers lead nowhere.
  virtual int64_t scratch_bytes(const Op& op) = 0;

  // Compiles now what launches of `op` need, on these tokens or fewer, and reads as little of it as
  // `scratch_bytes`. If that fails, it returns for people which slower code runs instead, and why.
  virtual std::string prepare(const Op& /*op*/) { return {}; }

  // For people: the implementation that runs attention of this shape, and whether it is not deterministic.
  virtual std::string describe_attention(const ops::AttentionShape& shape, DType dtype) = 0;

  // This back end's collectives among the group, whose members all call this. See open_communicator.
  virtual std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) = 0;

  // The same for a group that makes very many calls, none of them an exchange.
  virtual std::unique_ptr<Communicator> connect_for_many_calls(std::unique_ptr<RankGroup> group);
};

}  // namespace strata
