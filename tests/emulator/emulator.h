#pragma once

// What tests and stand-ins see of the emulated GPU beyond the CUDA runtime's own functions. A process has
// one, which it shares with the plug-ins that it loads.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/access.h"

namespace strata::emulator {

struct Settings {
  // Orders blocks and threads. With 0, streams run only when the host waits for them; with any other seed,
  // they run at random moments. STRATA_EMULATOR_SEED gives the first value.
  uint64_t seed = 0;

  // For index arithmetic at real sizes. If it is not 0, only this many blocks run at each end of a grid, and
  // only this many rows and columns at each end of a matrix product. New allocations then have any size,
  // hold zeros, and take memory only where they are touched.
  int64_t edge_blocks = 0;

  // Makes cudaHostRegister fail, as it does when the system will not lock more memory.
  bool refuse_pinning = false;
};

// Since the process started.
struct Counts {
  int64_t allocations = 0;       // of device memory, pinned memory, streams, events and cuBLAS handles
  int64_t synchronizations = 0;  // waits of the host, and queries that found the work done
  int64_t launches = 0;          // kernels and matrix products
};

// Drops queued work and clears a fault, which otherwise fails every later call, as on a GPU.
void reset(const Settings& settings = {});

Counts counts();

// Device addresses fault when they are dereferenced. This gives the address that holds the data; a host
// address is its own.
std::byte* backing(const void* address);

// Queues an operation that other processes may be waiting for, so it advances whenever the host waits for
// anything. Once the stream gets there, `poll` is called until it returns true. It must not block or call
// CUDA; an Error that it throws faults the device.
cudaError_t enqueue_exchange(cudaStream_t stream, std::string name, std::vector<Access> accesses,
                             std::function<bool()> poll);

}  // namespace strata::emulator
