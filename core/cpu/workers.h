#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/cpu/bf16_products.h"
#include "core/cpu/thread_pool.h"
#include "core/tensor.h"

namespace strata::cpu {

constexpr int64_t kCacheLineBytes = 64;

// x86 processors multiply denormal numbers a hundred times slower than others, and softmax breeds them.
enum class Denormals : uint8_t { keep, may_flush };

// The threads that run a kernel, and its scratch memory.
class Workers {
 public:
  Workers(int threads, ThreadPool& pool, std::span<std::byte> scratch, Denormals denormals,
          Bf16Products bf16_products);

  int threads() const { return threads_; }
  Bf16Products bf16_products() const { return bf16_products_; }

  // For a task that runs a kernel by itself, in its own part of the scratch.
  Workers alone(std::span<std::byte> scratch) const {
    return {1, pool_, scratch, denormals_, bf16_products_};
  }

  // Starts on a cache line.
  template <typename T>
  T* scratch() const {
    return reinterpret_cast<T*>(scratch_);
  }

  // Calls body(task, thread) for each task, on whichever thread is free. `body` does not throw.
  template <typename Body>
  void for_each_task(int64_t tasks, const Body& body) const {
    run(tasks, std::cref(body));  // by reference, so that nothing is allocated
  }

  // Calls body(first, end) for consecutive ranges that cover `count` items of `item_elements` each.
  template <typename Body>
  void for_each_range(int64_t count, int64_t item_elements, const Body& body) const {
    const int64_t size = divide_up(kTaskElements, std::max<int64_t>(item_elements, 1));
    for_each_task(divide_up(count, size),
                  [&](int64_t task, int) { body(task * size, std::min(count, (task + 1) * size)); });
  }

  template <typename Body>
  void for_each_row(const ConstTensor& matrix, const Body& body) const {
    for_each_range(matrix.rows, matrix.columns, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) body(row);
    });
  }

  // Less work than this is not worth waking a thread for.
  static constexpr int64_t kTaskElements = int64_t{1} << 16;

 private:
  void run(int64_t tasks, const TaskFunction& function) const;

  int threads_;
  ThreadPool& pool_;
  std::byte* scratch_;
  Denormals denormals_;
  Bf16Products bf16_products_;
};

}  // namespace strata::cpu
