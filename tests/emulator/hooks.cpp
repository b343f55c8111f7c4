// .cu files are compiled with -fsanitize=thread,alignment,bounds, but those sanitizers' libraries do not
// answer: the calls that the compiler plants before each load and store end here. Each module that has
// kernels gets a hidden copy of this file.

#include <link.h>

#include <algorithm>

#include "tests/emulator/kernel.h"

using strata::emulator::check_access;
using strata::emulator::trap;

namespace strata::emulator {

Module this_module() {
  // Touching it makes the loader allocate this thread's copy of all the module's thread_local variables.
  static thread_local Module cached;
  if (!cached.image.empty()) return cached;
  const auto visit = [](dl_phdr_info* info, size_t /*size*/, void* result) {
    uintptr_t begin = UINTPTR_MAX;
    uintptr_t end = 0;
    size_t shared_bytes = 0;
    for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      if (segment.p_type == PT_TLS) shared_bytes = segment.p_memsz;
      if (segment.p_type != PT_LOAD) continue;
      begin = std::min<uintptr_t>(begin, info->dlpi_addr + segment.p_vaddr);
      end = std::max<uintptr_t>(end, info->dlpi_addr + segment.p_vaddr + segment.p_memsz);
    }
    const auto ours = reinterpret_cast<uintptr_t>(&this_module);
    if (ours < begin || ours >= end) return 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers
    const auto* image = reinterpret_cast<const std::byte*>(begin);
    auto* shared = static_cast<std::byte*>(info->dlpi_tls_data);
    *static_cast<Module*>(result) = {{image, end - begin}, {shared, shared_bytes}};
    return 1;
  };
  dl_iterate_phdr(visit, &cached);
  return cached;
}

}  // namespace strata::emulator

// The start of each record that the undefined-behaviour checks pass.
struct SourceLine {
  const char* file;
  int line;
};

#define STRATA_ACCESS_HOOKS(prefix, bytes)       \
  void prefix##read##bytes(uintptr_t address) {  \
    check_access(address, bytes, false);         \
  }                                              \
  void prefix##write##bytes(uintptr_t address) { \
    check_access(address, bytes, true);          \
  }

#pragma GCC visibility push(hidden)
extern "C" {

STRATA_ACCESS_HOOKS(__tsan_, 1)
STRATA_ACCESS_HOOKS(__tsan_, 2)
STRATA_ACCESS_HOOKS(__tsan_, 4)
STRATA_ACCESS_HOOKS(__tsan_, 8)
STRATA_ACCESS_HOOKS(__tsan_, 16)

void __tsan_read_range(uintptr_t address, size_t bytes) {
  check_access(address, bytes, false);
}

void __tsan_write_range(uintptr_t address, size_t bytes) {
  check_access(address, bytes, true);
}

void __ubsan_handle_type_mismatch_v1(const SourceLine* where, uintptr_t /*address*/) {
  trap(cudaErrorMisalignedAddress, "a misaligned access", where->file, where->line);
}

void __ubsan_handle_out_of_bounds(const SourceLine* where, uintptr_t /*index*/) {
  trap(cudaErrorIllegalAddress, "an array index out of bounds", where->file, where->line);
}

// What the host code in a .cu file needs besides: constructors, and the guards of static variables.
void __tsan_init() {}
void __tsan_vptr_update(void** /*slot*/, void* /*table*/) {}
char __tsan_atomic8_load(const char* address, int /*order*/) {
  return __atomic_load_n(address, __ATOMIC_SEQ_CST);
}

}  // extern "C"
#pragma GCC visibility pop
