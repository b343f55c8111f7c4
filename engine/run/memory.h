#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/device.h"
#include "core/shared_memory.h"
#include "offload/store.h"
#include "parallel/program.h"

namespace strata::engine {

// An arena on the device, one on the host and a store on NVMe: all the memory that a job's programs ever use.
class Memory {
 public:
  // Fills in the size of `store`, and opens it only if it is needed. Keeps a reference to `reporter`.
  Memory(Device& device, const std::vector<Program>& programs, offload::StoreOptions store,
         std::shared_ptr<SharedMemory> shared, Reporter& reporter)
      : device_is_host_(device.info().shares_host_memory), shared_(std::move(shared)) {
    if (shared_) shared_arena_ = device.adopt(shared_->bytes());
    const TierBytes bytes = arena_bytes(programs);
    store.bytes = round_up(bytes[static_cast<int>(Tier::nvme)], kArenaAlignmentBytes);
    if (store.bytes > 0) {
      store_ = std::make_unique<offload::Store>(store, reporter);
      reporter.fact("nvme", store_->describe());
    }
    for (const Tier tier : {Tier::device, Tier::host})
      arenas_[static_cast<int>(tier)] =
          device.allocate(tier, round_up(bytes[static_cast<int>(tier)], kArenaAlignmentBytes));
  }

  // Some of Buffer::elements, as a vector. Empty on NVMe.
  Tensor view(const Buffer& buffer, Range part) const {
    if (buffer.tier == Tier::nvme) return {};
    std::byte* start = start_of(buffer);
    return Tensor::vector(start + bytes_for(buffer.dtype, part.first - buffer.origin), buffer.dtype,
                          part.count);
  }

  // All of them; empty for kNoBuffer.
  Tensor view(const Program& program, BufferId id) const {
    return id == kNoBuffer ? Tensor() : view(program.buffers[id], program.buffers[id].elements());
  }

  // Whether the host can use the buffer's views as its own memory.
  bool host_reaches(const Buffer& buffer) const {
    return !buffer.is_chunked() &&
           (buffer.tier == Tier::host || (buffer.tier == Tier::device && device_is_host_));
  }

  // Null without a store.
  std::unique_ptr<offload::Store::Channel> open_channel() const {
    return store_ ? store_->open_channel() : nullptr;
  }

 private:
  std::byte* start_of(const Buffer& buffer) const {
    if (buffer.shared) return shared_arena_->bytes().data() + buffer.offset;
    const int64_t before = buffer.tier == Tier::host && shared_ ? std::ssize(shared_->bytes()) : 0;
    return arenas_[static_cast<int>(buffer.tier)]->bytes().data() + (buffer.offset - before);
  }

  bool device_is_host_;
  std::shared_ptr<SharedMemory> shared_;  // stands for the start of the host's arena
  std::unique_ptr<Arena> shared_arena_;
  std::unique_ptr<offload::Store> store_;
  std::array<std::unique_ptr<Arena>, 2> arenas_;
};

// A chunk on NVMe, and the slot that it goes to or comes from.
inline offload::Extent extent_of(const Buffer& chunk, std::byte* slot) {
  return {chunk.offset, {slot, static_cast<size_t>(chunk.bytes)}};
}

}  // namespace strata::engine
