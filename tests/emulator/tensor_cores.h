#pragma once

// The twins of the instructions in core/cuda/tensor_cores.cuh, which says what they do.

#include <cstdint>

namespace strata::emulator {

void* dynamic_shared_memory();

// The destination holds NaN until the copy is finished.
void start_copy(void* shared, const void* global, bool present);
void finish_copies();
void group_copies();
void finish_copy_groups(int pending);

template <int kPending>
void finish_copy_groups() {
  finish_copy_groups(kPending);
}

// Rows of one matrix that share a bank are a fault here. On a GPU they only take turns.
template <bool kTransposed>
void load_matrices(uint32_t (&pairs)[4], const void* row);

void multiply_add(float* upper, float* lower, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace strata::emulator
