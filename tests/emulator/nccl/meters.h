#pragma once

// What a test sees of the stand-in for NCCL.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>

#include "core/error.h"
#include "core/installation.h"

namespace strata::emulator::nccl {

struct Meters {
  // Of device memory, for each algorithm of a communicator and for each direction to each peer.
  std::atomic<int64_t> bytes_of_connection = int64_t{1} << 20;

  std::atomic<int64_t> held_bytes = 0;  // by all communicators, now
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> threads = 0;  // that NCCL would have started for those
};

inline Meters& meters_of_stand_in() {
  void* library = dlopen((plugin_folder() / "libstrata_nccl_emulated.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  STRATA_CHECK(library != nullptr);
  return *static_cast<Meters*>(dlsym(library, "strata_nccl_meters"));
}

}  // namespace strata::emulator::nccl
