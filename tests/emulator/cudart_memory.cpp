// The CUDA runtime's functions for memory. Copies and fills on stream 0 are left out, so they fail to link.

#include <cstring>

#include "tests/emulator/machine.h"

using namespace strata::emulator;

namespace {

// With Settings::edge_blocks, a copy or fill leaves out all but this much at each end.
constexpr size_t kSparseEdgeBytes = 16 << 20;

cudaError_t allocate(const char* name, Space space, void** address, size_t bytes) {
  *address = nullptr;
  const cudaError_t status = call(name, [&](Machine& machine) {
    if (bytes == 0) return;
    ++machine.counts.allocations;
    *address = machine.memory.allocate(space, static_cast<int64_t>(bytes), machine.settings.edge_blocks > 0);
  });
  const bool full = status == cudaSuccess && bytes > 0 && *address == nullptr;
  return full ? fail_once(cudaErrorMemoryAllocation) : status;
}

cudaError_t release(const char* name, Space space, void* address) {
  return call_to_release(name, [&](Machine& machine) {
    if (address == nullptr && space != Space::registered) return;
    const Allocation& allocation = machine.memory.starting_at(address, space);
    const Access range = Access::writing(address, allocation.bytes);
    machine.memory.release(allocation);
    machine.streams.require_idle(range);
  });
}

// An operation that calls `move(offset, bytes)` for the parts of a transfer that are carried out.
template <typename Move>
std::function<bool()> transfer(const Machine& machine, size_t bytes, Move move) {
  const bool edges_only = machine.settings.edge_blocks > 0 && bytes > 2 * kSparseEdgeBytes;
  return [=] {
    if (bytes > 0) move(0, edges_only ? kSparseEdgeBytes : bytes);
    if (edges_only) move(bytes - kSparseEdgeBytes, kSparseEdgeBytes);
    return true;
  };
}

cudaMemcpyKind direction(Space from, Space to) {
  if (from == Space::device) return to == Space::device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  return to == Space::device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

}  // namespace

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(__func__, Space::device, address, bytes);
}

cudaError_t cudaFree(void* address) {
  return release(__func__, Space::device, address);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return allocate(__func__, Space::pinned, address, bytes);
}

cudaError_t cudaFreeHost(void* address) {
  return release(__func__, Space::pinned, address);
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  bool refused = false;
  const cudaError_t status = call(__func__, [&](Machine& machine) {
    ++machine.counts.allocations;
    const auto size = static_cast<int64_t>(bytes);
    refused = size > Memory::kLargestRegistration ||
              size > machine.settings.pinnable_bytes - machine.memory.bytes_in(Space::registered);
    machine.memory.register_host(address, size, refused ? Space::refused : Space::registered);
  });
  return refused ? fail_once(cudaErrorMemoryAllocation) : status;
}

cudaError_t cudaHostUnregister(void* address) {
  Space space = Space::registered;
  call_to_release(__func__, [&](Machine& machine) {
    const Allocation* allocation = machine.memory.find(reinterpret_cast<uintptr_t>(address));
    if (allocation != nullptr && allocation->space == Space::refused) space = Space::refused;
  });
  const cudaError_t status = release(__func__, space, address);
  return status == cudaSuccess && space == Space::refused ? fail_once(cudaErrorHostMemoryNotRegistered)
                                                          : status;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&](Machine& machine) {
    const bool has_any_size = machine.settings.edge_blocks > 0;
    *free = has_any_size ? INT64_MAX : machine.memory.free_bytes();
    *total = has_any_size ? INT64_MAX : Memory::kDeviceBytes;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call(__func__, [&](Machine& machine) {
    const Access source = Access::reading(from, static_cast<int64_t>(bytes));
    const Access target = Access::writing(to, static_cast<int64_t>(bytes));
    std::vector<Access> on_host;
    Traffic traffic{"cudaMemcpyAsync"};
    if (bytes > 0) {
      const auto actual = direction(machine.memory.holder(source).space, machine.memory.holder(target).space);
      require(kind == cudaMemcpyDefault || kind == actual, "the direction does not match the pointers");
      require(!overlap(source, target), "source and destination overlap");
      for (const Access& end : {source, target}) {
        if (machine.memory.holder(end).space != Space::device) {
          on_host.push_back(end);
        } else {
          (end.writes ? traffic.written_bytes : traffic.read_bytes) = end.row_bytes;
        }
      }
    }
    const auto move = [to = backing(to), from = backing(from)](size_t offset, size_t count) {
      std::memcpy(to + offset, from + offset, count);
    };
    std::function<bool()> run = transfer(machine, bytes, move);
    if (machine.settings.edge_blocks == 0) run = machine.host_watch.guard(on_host, std::move(run));
    machine.enqueue(stream, {"cudaMemcpyAsync", {source, target}, machine.counted(traffic, std::move(run))});
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return call(__func__, [&](Machine& machine) {
    const Access target = Access::writing(to, static_cast<int64_t>(bytes));
    machine.require_on_device(target);
    const auto move = [to = backing(to), value](size_t offset, size_t count) {
      std::memset(to + offset, value, count);
    };
    const Traffic traffic{"cudaMemsetAsync", 0, target.row_bytes};
    machine.enqueue(stream,
                    {traffic.name, {target}, machine.counted(traffic, transfer(machine, bytes, move))});
  });
}
