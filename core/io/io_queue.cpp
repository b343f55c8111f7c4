#include "core/io/io_queue.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace strata {
namespace {

constexpr int64_t kMostAttemptBytes = int64_t{1} << 30;  // one call moves under 2 GiB
constexpr int kMostStalls = 64;

std::unique_ptr<io::Backend> open_backend(IoEngine engine, int depth, SystemCalls& calls) {
  io::throw_if_refused(calls.before_setup(engine));
  if (engine == IoEngine::io_uring) return io::open_io_uring(depth);
  return engine == IoEngine::libaio ? io::open_libaio(depth) : io::open_threads(depth);
}

std::string_view likely_reason(IoEngine engine, int error) {
  if (engine == IoEngine::io_uring && error == EPERM)
    return ": a container or kernel.io_uring_disabled forbids it";
  if (engine == IoEngine::io_uring && error == ENOMEM)
    return ": the memlock limit, ulimit -l, may be too low";
  if (engine == IoEngine::libaio && error == EAGAIN) return ": fs.aio-max-nr is used up";
  return "";
}

std::string refusal(IoEngine engine, const std::system_error& error) {
  return fmt::format("{} is not available ({}{})", name_of(engine), error.code().message(),
                     likely_reason(engine, error.code().value()));
}

}  // namespace

std::string why_unavailable(IoEngine engine) {
  try {
    open_backend(engine, 1, SystemCalls::or_real(nullptr));
    return "";
  } catch (const std::system_error& error) {
    return refusal(engine, error);
  }
}

std::string IoFailure::cause() const {
  return error == ENODATA ? "the transfer ended early" : std::generic_category().message(error);
}

IoQueue::IoQueue(IoEngine first, int depth, SystemCalls* calls)
    : calls_(SystemCalls::or_real(calls)), engine_(first), slots_(depth) {
  STRATA_CHECK(depth > 0);
  while (!backend_) {
    try {
      backend_ = open_backend(engine_, depth, calls_);
    } catch (const std::system_error& error) {
      if (engine_ == IoEngine::threads)
        throw Error("Cannot start threads for disk I/O: {}.", error.code().message());
      refusals_ += (refusals_.empty() ? "" : ", and ") + refusal(engine_, error);
      engine_ = kIoEngines[static_cast<int>(engine_) + 1];
    }
  }
  free_slots_.reserve(depth);
  outcomes_.reserve(depth);
  finished_.reserve(depth);
}

std::optional<IoFailure> IoQueue::run(std::span<const IoRequest> requests, const Hooks& hooks) {
  for (const IoRequest& request : requests) {
    STRATA_CHECK(request.offset % kIoBlockBytes == 0 &&
                 reinterpret_cast<uintptr_t>(request.memory.data()) % kIoBlockBytes == 0);
  }
  requests_ = requests;
  next_ = 0;
  failure_.reset();
  finished_.clear();
  free_slots_.clear();
  for (int slot = 0; slot < std::ssize(slots_); ++slot) free_slots_.push_back(slot);
  try {
    for (size_t announced = 0;;) {
      // The disk gets its work before the hooks get theirs.
      fill();
      if (failure_) break;
      for (; hooks.started && announced < next_; ++announced) hooks.started(announced);
      for (size_t i = 0; hooks.finished && i < finished_.size(); ++i) hooks.finished(finished_[i]);
      finished_.clear();
      if (in_flight_ == 0) break;
      // Each wake takes a core from compute, so wait for half of the queue, or for all if nothing else is
      // left to do.
      const bool is_idle = next_ == requests.size() && !hooks.finished;
      outcomes_.clear();
      backend_->collect(is_idle ? in_flight_ : (in_flight_ + 1) / 2, outcomes_);
      in_flight_ -= static_cast<int>(outcomes_.size());
      for (const io::Outcome outcome : outcomes_) settle(outcome);
    }
  } catch (...) {
    drain();
    throw;
  }
  drain();
  return failure_;
}

void IoQueue::fill() {
  for (; !failure_ && next_ < requests_.size() && !free_slots_.empty(); ++next_) {
    if (requests_[next_].memory.empty()) {
      finished_.push_back(next_);
      continue;
    }
    const int slot = free_slots_.back();
    free_slots_.pop_back();
    slots_[slot] = {.request = next_};
    attempt(slot);
  }
  backend_->start();
}

void IoQueue::attempt(int slot) {
  Entry& state = slots_[slot];
  IoRequest rest = requests_[state.request];
  const int64_t bytes = std::min(whole_blocks(std::ssize(rest.memory)) - state.done_bytes, kMostAttemptBytes);
  rest.offset += state.done_bytes;
  rest.memory = {rest.memory.data() + state.done_bytes, static_cast<size_t>(bytes)};
  state.allowed_bytes = std::min(bytes, calls_.before_transfer(rest));
  if (state.allowed_bytes <= 0) return settle({slot, state.allowed_bytes});
  rest.memory = rest.memory.first(whole_blocks(state.allowed_bytes));
  backend_->add(slot, rest);
  ++in_flight_;
}

void IoQueue::settle(io::Outcome outcome) {
  if (failure_) return;
  Entry& state = slots_[outcome.slot];
  const IoRequest& request = requests_[state.request];
  if (outcome.result == 0) return fail(outcome.slot, ENODATA);
  if (outcome.result < 0) {
    const int error = static_cast<int>(outcome.result);
    return state.patience.waits_out(error) ? attempt(outcome.slot) : fail(outcome.slot, -error);
  }
  const int64_t moved = std::min(outcome.result, state.allowed_bytes);
  calls_.after_transfer({request.direction,
                         request.descriptor,
                         request.offset + state.done_bytes,
                         {request.memory.data() + state.done_bytes, static_cast<size_t>(moved)}});
  const int64_t size = std::ssize(request.memory);
  if (state.done_bytes + moved >= (request.direction == IoDirection::read ? size : whole_blocks(size))) {
    finished_.push_back(state.request);
    return free_slots_.push_back(outcome.slot);
  }
  // Direct I/O can only go on from the start of a block.
  if (moved >= kIoBlockBytes) {
    state.done_bytes += moved / kIoBlockBytes * kIoBlockBytes;
    state.patience = {};
    state.stalls = 0;
  } else if (++state.stalls == kMostStalls) {
    return fail(outcome.slot, ENODATA);
  }
  attempt(outcome.slot);
}

void IoQueue::fail(int slot, int error) {
  failure_ = {slots_[slot].request, error};
}

void IoQueue::drain() {
  if (in_flight_ == 0) return;
  backend_->start();
  outcomes_.clear();
  backend_->collect(in_flight_, outcomes_);
  in_flight_ = 0;
}

}  // namespace strata
