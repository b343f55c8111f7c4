#pragma once

#include <array>
#include <boost/context/detail/fcontext.hpp>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace strata::emulator {

// Runs the threads of one block on the calling thread. A CUDA thread takes a stack of its own only if it has
// to wait, so a kernel without barriers costs one call per thread.
//
// Code that leaves a fiber is built without AddressSanitizer, which therefore needs no notice of a switch.
class Fibers {
 public:
  static constexpr int kMaxThreads = 1024;

  // `resume` is told which thread is about to run, and `body` is a thread's whole work.
  Fibers(void (*resume)(int thread), void (*body)());
  Fibers(const Fibers&) = delete;
  Fibers& operator=(const Fibers&) = delete;
  ~Fibers();

  // Starts the threads in this order. Returns once none can advance: true if all of them have finished.
  bool run(std::span<const int> order);

  // For the running thread.
  int current() const { return current_; }
  void sleep() { leave(&contexts_[current_]); }
  void wake(int thread) { ready_[ready_count_++] = thread; }
  [[noreturn]] void abandon();

  bool on_a_stack(uintptr_t address) const {
    return address - reinterpret_cast<uintptr_t>(stacks_) < kMaxThreads * kSlotBytes;
  }

 private:
  using Context = boost::context::detail::fcontext_t;
  static constexpr size_t kGuardBytes = 64 << 10;
  static constexpr size_t kSlotBytes = 256 << 10;

  static void enter(boost::context::detail::transfer_t from);
  void leave(Context* saved);
  void switch_to(Context next, Context* saved);

  void (*resume_)(int);
  void (*body_)();
  std::byte* stacks_ = nullptr;
  int usable_stacks_ = 0;
  int used_stacks_ = 0;
  std::vector<int> free_stacks_;
  int entered_stack_ = 0;

  std::span<const int> order_;
  size_t started_ = 0;
  size_t finished_ = 0;
  int current_ = 0;
  std::array<int, kMaxThreads> ready_{};
  int ready_count_ = 0;
  std::array<Context, kMaxThreads> contexts_{};
  Context host_ = nullptr;
  Context* leaving_ = nullptr;  // receives the context that was just left
};

}  // namespace strata::emulator
