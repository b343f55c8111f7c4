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

  // cudaHostRegister fails beyond this total, as it does when the system will not lock more memory. Copies
  // may then use that range, and no other pageable memory, until cudaHostUnregister is called for it.
  int64_t pinnable_bytes = INT64_MAX;

  // Keeps a Traffic for each operation that runs. Kernels are then not searched for races in device memory.
  bool count_traffic = false;

  // Matrix products are checked and counted, but leave their results unwritten.
  bool skip_products = false;

  // Makes mma and ldmatrix do nothing in kernels. cuBLASLt's stand-in still works.
  bool faulty_tensor_cores = false;

  // The compute capability, as in sm_89. FP8 needs that much.
  int architecture = 89;

  // cuBLASLt's stand-in forgets the scale of an FP8 product's A.
  bool faulty_fp8 = false;
};

// What one operation did to device memory. A byte counts once however often it is read, and once however
// often it is written. A kernel's bytes are those that its threads touched, and a product's are its operands.
struct Traffic {
  std::string name;  // a kernel's, or cublasLtMatmul, cudaMemcpyAsync or cudaMemsetAsync
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;

  bool operator==(const Traffic&) const = default;
};

// Since the process started.
struct Counts {
  int64_t allocations = 0;       // of device memory, pinned memory, streams, events and cuBLAS handles
  int64_t synchronizations = 0;  // waits of this thread, and queries that found the work done
  int64_t launches = 0;          // kernels and matrix products
};

// Drops queued work and clears a fault, which otherwise fails every later call, as on a GPU.
void reset(const Settings& settings = {});

Counts counts();

// What has run since the last call or `reset`, in order. See Settings::count_traffic.
std::vector<Traffic> take_traffic();

// Device addresses fault when they are dereferenced. This gives the address that holds the data; a host
// address is its own.
std::byte* backing(const void* address);

// Takes device memory as a library does for itself, with nothing behind it. False if there is no room. A
// negative number gives it back.
bool hold_device_memory(int64_t bytes);

// Queues an operation that other processes may be waiting for, so it advances whenever the host waits for
// anything. Once the stream gets there, `poll` is called until it returns true. It must not block or call
// CUDA; an Error that it throws faults the device.
cudaError_t enqueue_exchange(cudaStream_t stream, std::string name, std::vector<Access> accesses,
                             std::function<bool()> poll);

}  // namespace strata::emulator
