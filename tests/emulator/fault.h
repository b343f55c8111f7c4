#pragma once

#include <cuda_runtime_api.h>

#include <utility>

#include "core/error.h"

namespace strata::emulator {

// A misuse of the device. It fails the call that finds it and every later one.
class Fault : public Error {
 public:
  template <typename... Args>
  Fault(cudaError_t code, fmt::format_string<Args...> format, Args&&... args)
      : Error(format, std::forward<Args>(args)...), code_(code) {}

  cudaError_t code() const { return code_; }

 private:
  cudaError_t code_;
};

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw Fault(cudaErrorInvalidValue, format, std::forward<Args>(args)...);
}

}  // namespace strata::emulator
