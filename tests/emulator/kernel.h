#pragma once

// What the code of an emulated kernel calls in the emulator. Kernels reach it through shim.h and hooks.cpp.

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tests/emulator/access.h"

namespace strata::emulator {

// The program or library that holds a kernel.
struct Module {
  std::span<const std::byte> image;  // code and constants
  std::span<std::byte> shared;       // this thread's thread_local variables, which __shared__ ones are
};

// Each module has its own copy, from hooks.cpp.
[[gnu::visibility("hidden")]] Module this_module();

struct Launch {
  std::string name;
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;  // dynamic
  const void* kernel = nullptr;
  std::vector<Access> views;
  std::vector<std::byte> parameters;
  void (*run_thread)(const void* parameters) = nullptr;
  Module (*module)() = nullptr;
};

// Errors are left for cudaGetLastError.
void enqueue_kernel(cudaStream_t stream, Launch launch);

// `line` tells one barrier from another.
void block_barrier(int line);

enum class WarpCall : uint8_t { barrier, shuffle, ballot, matrix };

// Waits for the lanes in `mask`. A shuffle returns the value of lane `source`, and a ballot the lanes whose
// value is not 0.
uint64_t meet_warp(WarpCall call, uint32_t mask, uint64_t value, int source);
int lane_index();

// Waits for the whole warp, which then carries out `instruction` once, on what each lane brought.
using WarpOperands = std::array<void*, 32>;
void run_in_warp(void (*instruction)(const WarpOperands&), void* own);

// Ends the kernel unless it may touch this memory. Does nothing in host code.
void check_access(uintptr_t address, uint64_t bytes, bool writes);

// The same, for 16 bytes that must be aligned and lie in shared memory.
void check_shared_pack(const void* address, bool writes);

// Ends the kernel, or in host code the process.
[[noreturn]] void trap(cudaError_t code, const char* what, const char* file, int line);

}  // namespace strata::emulator
