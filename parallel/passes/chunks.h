#pragma once

// How what lives off the device is cut up.

#include <vector>

#include "core/tensor.h"
#include "parallel/program.h"

namespace strata::inline parallel {

// As few parts as have at most `most` elements each, which is a multiple of `granule`. They are about equal.
inline std::vector<Range> cut_evenly(Range range, int64_t most, int64_t granule = 16) {
  std::vector<Range> parts;
  if (range.empty()) return parts;
  const int64_t size = round_up(divide_up(range.count, divide_up(range.count, most)), granule);
  for (int64_t first = range.first; first < range.end(); first += size)
    parts.push_back(overlap({first, size}, range));
  return parts;
}

// Gives the buffer a home in `tier`, with a chunk for each of the parts, which tile it.
inline void move_home(Program& program, BufferId id, Tier tier, DType dtype,
                      const std::vector<Range>& parts) {
  Buffer chunk = program.buffers[id];
  program.buffers[id].tier = chunk.tier = tier;
  program.buffers[id].first_chunk = static_cast<BufferId>(program.buffers.size());
  program.buffers[id].chunk_count = static_cast<int>(parts.size());
  chunk.copy_of = id;
  chunk.dtype = dtype;
  for (const Range& part : parts) {
    chunk.origin = part.first;
    chunk.bytes = bytes_for(dtype, part.count);
    program.add(chunk);
  }
}

// A passing copy of some of a buffer's elements.
inline BufferId add_copy(Program& program, BufferId id, Range part, Tier tier, DType dtype,
                         std::optional<Pool> pool = {}) {
  const Buffer& buffer = program.buffers[id];
  return program.add({.role = buffer.role,
                      .tier = tier,
                      .bytes = bytes_for(dtype, part.count),
                      .owner = buffer.owner,
                      .micro_batch = buffer.micro_batch,
                      .dtype = dtype,
                      .origin = part.first,
                      .copy_of = program.original(id),
                      .pool = pool});
}

// The slots on the host that it passes through.
inline Pool host_pool_of(const Buffer& buffer) {
  if (!buffer.is_state()) return Pool::activations;
  return buffer.role == Role::weights || buffer.role == Role::gradient ? Pool::state : Pool::optimizer;
}

inline StreamKind stream_of(ActionKind move, Pool pool) {
  using enum StreamKind;
  static_assert(static_cast<int>(ActionKind::convert) - static_cast<int>(ActionKind::load) == 4);
  constexpr StreamKind streams[][3] = {{state_upload, state_upload, upload},
                                       {state_download, state_download, download},
                                       {state_read, optimizer_read, activation_read},
                                       {state_write, optimizer_write, activation_write},
                                       {compute, compute, compute}};
  return streams[static_cast<int>(move) - static_cast<int>(ActionKind::load)][static_cast<int>(pool)];
}

// Copies `part` between two buffers that stand for the same one.
inline Action move_action(const Program& program, ActionKind kind, BufferId source, BufferId target,
                          Range part) {
  const Buffer& buffer = program.buffers[source];
  return {
      .kind = kind,
      .stream = stream_of(kind, host_pool_of(buffer)),
      .group = buffer.is_state() ? buffer.owner : -1,
      .micro_batch = buffer.micro_batch,
      .bindings = {{Role::source, source, Access::read, part}, {Role::target, target, Access::write, part}}};
}

}  // namespace strata::inline parallel
