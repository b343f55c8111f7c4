#include "engine/run/state_access.h"

#include <cstring>

namespace strata::engine {

StateAccess::StateAccess(const Program& program, const Memory& memory)
    : program_(program), memory_(memory), is_blank_(program.buffers.size()) {
  const Tensor slots = memory.view(program, program.state.disk_cache);
  if (slots.empty()) return;
  channel_ = memory.open_channel();
  cache_[0].slot = slots.data;
  cache_[1].slot = slots.data + slots.extent_bytes() / 2;
}

void StateAccess::clear(Stream& stream) {
  for (BufferId id = 0; id < std::ssize(program_.buffers); ++id) {
    const Buffer& buffer = program_.buffers[id];
    if (!buffer.persistent || !buffer.is_state() || buffer.is_chunked()) continue;
    if (buffer.shared) continue;  // starts as zeros, and its owner may be writing it
    const Tensor all = memory_.view(program_, id);
    if (buffer.tier == Tier::device) stream.launch(ops::Zero{all});
    if (buffer.tier == Tier::host) std::memset(all.data, 0, buffer.bytes);
    // A gradient is written before it is read.
    is_blank_[id] = buffer.tier == Tier::nvme && buffer.role != Role::gradient;
  }
  stream.synchronize();
}

// Calls copy(where the run lies, its tier, its distance from the start of `part`, its size), in bytes.
template <typename Copy>
void StateAccess::for_each_run(BufferId id, Range part, bool writes, const Copy& copy) {
  const Range homes = program_.homes_of(id);
  for (auto each = static_cast<BufferId>(homes.first); each < homes.end(); ++each) {
    const Buffer& chunk = program_.buffers[each];
    const Range run = overlap(part, chunk.elements());
    if (run.empty()) continue;
    const auto bytes = [&](int64_t elements) { return bytes_for(chunk.dtype, elements); };
    std::byte* start = chunk.tier == Tier::nvme ? fetch(each, writes) : memory_.view(program_, each).data;
    copy(start + bytes(run.first - chunk.origin), chunk.tier, bytes(run.first - part.first),
         bytes(run.count));
  }
}

void StateAccess::write(Stream& stream, BufferId id, Range part, const std::byte* from) {
  for_each_run(id, part, true, [&](std::byte* place, Tier tier, int64_t distance, int64_t bytes) {
    if (tier == Tier::device) return stream.copy(from + distance, place, bytes);
    std::memcpy(place, from + distance, bytes);
  });
  stream.synchronize();
}

void StateAccess::read(Stream& stream, BufferId id, Range part, std::byte* into) {
  for_each_run(id, part, false, [&](const std::byte* place, Tier tier, int64_t distance, int64_t bytes) {
    if (tier == Tier::device) return stream.copy(place, into + distance, bytes);
    std::memcpy(into + distance, place, bytes);
  });
  stream.synchronize();
}

void StateAccess::finish() {
  if (!channel_) return;
  for (BufferId id = 0; id < std::ssize(is_blank_); ++id) {
    if (is_blank_[id]) fetch(id, true);
  }
  for (Cached& entry : cache_) evict(entry);
}

std::byte* StateAccess::fetch(BufferId chunk, bool writes) {
  if (cache_[0].chunk != chunk) std::swap(cache_[0], cache_[1]);
  Cached& entry = cache_[0];
  if (entry.chunk != chunk) {
    evict(entry);
    const offload::Extent extent = extent_of(program_.buffers[chunk], entry.slot);
    if (is_blank_[chunk]) {
      std::memset(entry.slot, 0, extent.memory.size());
    } else {
      channel_->read({&extent, 1});
    }
    entry = {chunk, entry.slot, is_blank_[chunk]};
    is_blank_[chunk] = false;
  }
  entry.is_changed = entry.is_changed || writes;
  return entry.slot;
}

void StateAccess::evict(Cached& entry) {
  if (entry.is_changed) {
    const offload::Extent extent = extent_of(program_.buffers[entry.chunk], entry.slot);
    channel_->write({&extent, 1});
  }
  entry = {.slot = entry.slot};
}

}  // namespace strata::engine
