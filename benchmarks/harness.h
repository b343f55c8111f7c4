#pragma once

// What the benchmarks' programs have in common.

#include <chrono>
#include <cstdio>
#include <exception>

namespace strata {

double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// For `main`: prints any error that `program` throws.
int exit_status_of(const auto& program) try {
  program();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace strata
