#pragma once

// The simplest loops that reach the machine's limits.

#include <cstdint>

namespace strata {

// Keeps each thread's fp32 multiply-add units full for a few milliseconds. Returns the operations done.
double run_multiply_adds(int threads);

// y += x
void add_arrays(const float* x, float* y, int64_t count, int threads);

}  // namespace strata
