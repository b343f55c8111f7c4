#pragma once

#include <gtest/gtest.h>

#include <numeric>
#include <string>
#include <vector>

#include "core/cuda/check.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/sample_kernels.h"
#include "tests/support.h"

namespace strata::emulator {

inline void ok(cudaError_t status) {
  cuda::check(status, "a test");
}

inline Input input(const Output& view) {
  return {view.data, view.rows, view.columns, view.stride};
}

// A fresh device with two streams and an event.
class EmulatorTest : public testing::Test {
 protected:
  EmulatorTest() {
    reset();
    ok(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    ok(cudaStreamCreateWithFlags(&other_, cudaStreamNonBlocking));
    ok(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }

  ~EmulatorTest() override {
    reset();
    for (void* allocation : allocations_) cudaFree(allocation);
    cudaEventDestroy(event_);
    cudaStreamDestroy(other_);
    cudaStreamDestroy(stream_);
  }

  Output fresh(int64_t rows, int64_t columns) {
    ok(cudaMalloc(&allocations_.emplace_back(), rows * columns * sizeof(float)));
    return {static_cast<float*>(allocations_.back()), rows, columns, columns};
  }

  // Holds 0, 1, 2, ...
  Output counting(int64_t rows, int64_t columns) {
    const Output view = fresh(rows, columns);
    std::iota(&at(view, 0, 0), &at(view, 0, 0) + rows * columns, 0.0F);
    return view;
  }

  // Looks behind the runtime's back, and so runs nothing.
  static float& at(const Output& view, int64_t row, int64_t column) {
    return *reinterpret_cast<float*>(backing(view.row(row) + column));
  }

  // The error that the caller gets from `action` and a wait for the device, or "". Clears it.
  static std::string error_of(const std::function<void()>& action, const Settings& settings = {}) {
    reset(settings);
    std::string text;
    try {
      action();
      ok(cudaDeviceSynchronize());
    } catch (const Error& error) {
      text = error.what();
    }
    reset();
    return text;
  }

  cudaStream_t stream_ = nullptr;
  cudaStream_t other_ = nullptr;
  cudaEvent_t event_ = nullptr;
  std::vector<void*> allocations_;
};

}  // namespace strata::emulator
