#include "tests/emulator/fibers.h"

#include <sys/mman.h>

#include "core/error.h"

namespace strata::emulator {

using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;
using boost::context::detail::transfer_t;

Fibers::Fibers(void (*resume)(int), void (*body)()) : resume_(resume), body_(body) {
  void* stacks = mmap(nullptr, kMaxThreads * kSlotBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  STRATA_CHECK(stacks != MAP_FAILED);
  stacks_ = static_cast<std::byte*>(stacks);
}

Fibers::~Fibers() {
  munmap(stacks_, kMaxThreads * kSlotBytes);
}

bool Fibers::run(std::span<const int> order) {
  order_ = order;
  started_ = finished_ = 0;
  ready_count_ = used_stacks_ = 0;
  free_stacks_.clear();
  leave(&host_);
  return finished_ == order.size();
}

void Fibers::enter(transfer_t from) {
  Fibers& self = *static_cast<Fibers*>(from.data);
  *self.leaving_ = from.fctx;
  const int stack = self.entered_stack_;
  while (self.ready_count_ == 0 && self.started_ < self.order_.size()) {
    self.resume_(self.current_ = self.order_[self.started_++]);
    self.body_();
    ++self.finished_;
  }
  self.free_stacks_.push_back(stack);
  Context never_resumed = nullptr;
  self.leave(&never_resumed);
}

// Woken threads go first, which keeps few stacks in use.
void Fibers::leave(Context* saved) {
  if (ready_count_ > 0) {
    resume_(current_ = ready_[--ready_count_]);
    return switch_to(contexts_[current_], saved);
  }
  if (started_ == order_.size()) return switch_to(host_, saved);

  if (free_stacks_.empty()) free_stacks_.push_back(used_stacks_++);
  entered_stack_ = free_stacks_.back();
  free_stacks_.pop_back();
  std::byte* bottom = stacks_ + entered_stack_ * kSlotBytes + kGuardBytes;
  if (entered_stack_ == usable_stacks_) {
    STRATA_CHECK(mprotect(bottom, kSlotBytes - kGuardBytes, PROT_READ | PROT_WRITE) == 0);
    ++usable_stacks_;
  }
  // Tops at equal offsets would compete for the same few cache lines.
  const size_t bytes = kSlotBytes - kGuardBytes - entered_stack_ % 128 * 448;
  switch_to(make_fcontext(bottom + bytes, bytes, enter), saved);
}

void Fibers::switch_to(Context next, Context* saved) {
  leaving_ = saved;
  Context left = jump_fcontext(next, this).fctx;
  *leaving_ = left;
}

void Fibers::abandon() {
  Context never_resumed = nullptr;
  switch_to(host_, &never_resumed);
  __builtin_unreachable();
}

}  // namespace strata::emulator
