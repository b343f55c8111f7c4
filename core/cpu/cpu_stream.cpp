#include "core/cpu/cpu_stream.h"

#include <cstring>

#include "core/random.h"

namespace strata::cpu {
namespace {

constexpr uint64_t kRingSize = 1024;

}  // namespace

void StreamPoint::sleep_until_reached(std::unique_lock<std::mutex>& lock) const {
  if (progress) progress->advanced.wait(lock, [&] { return progress->finished >= count; });
}

void CpuEvent::synchronize() {
  std::unique_lock lock(group_.mutex);
  const StreamPoint point = point_;  // a later record does not move this wait
  point.sleep_until_reached(lock);
  if (group_.failure) std::rethrow_exception(group_.failure);
}

double CpuEvent::seconds_since(const Event& earlier) const {
  const std::lock_guard lock(group_.mutex);
  return std::chrono::duration<double>(*time_ - *dynamic_cast<const CpuEvent&>(earlier).time_).count();
}

CpuStream::CpuStream(StreamGroup& group, int threads, Bf16Products bf16_products,
                     std::optional<uint64_t> disturbance_key)
    : group_(group),
      kernels_(threads, bf16_products),
      disturbance_key_(disturbance_key),
      ring_(kRingSize),
      thread_([this] { serve(); }) {}

CpuStream::~CpuStream() {
  {
    const std::lock_guard lock(group_.mutex);
    closing_ = true;
  }
  has_work_.notify_one();
  thread_.join();
}

void CpuStream::launch(const Op& op) {
  std::unique_lock lock(group_.mutex);
  push(Launch{op, scratch_}, lock);
}

void CpuStream::copy(const std::byte* from, std::byte* to, int64_t bytes) {
  std::unique_lock lock(group_.mutex);
  if (bytes > 0) push(Copy{from, to, bytes}, lock);
}

void CpuStream::call(Call function) {
  std::unique_lock lock(group_.mutex);
  push(std::move(function), lock);
}

void CpuStream::record(Event& event) {
  auto& recorded = dynamic_cast<CpuEvent&>(event);
  std::unique_lock lock(group_.mutex);
  push(Record{recorded.time_}, lock);
  recorded.point_ = {progress_, queued_};
}

void CpuStream::wait(const Event& event) {
  std::unique_lock lock(group_.mutex);
  push(dynamic_cast<const CpuEvent&>(event).point_, lock);
}

void CpuStream::synchronize() {
  std::unique_lock lock(group_.mutex);
  progress_->advanced.wait(lock, [&] { return progress_->finished == queued_; });
  if (group_.failure) std::rethrow_exception(group_.failure);
}

void CpuStream::push(Work work, std::unique_lock<std::mutex>& lock) {
  progress_->advanced.wait(lock, [&] { return queued_ - progress_->finished < kRingSize; });
  ring_[queued_++ % kRingSize] = std::move(work);
  has_work_.notify_one();
}

void CpuStream::serve() {
  std::unique_lock lock(group_.mutex);
  uint64_t& finished = progress_->finished;
  while (true) {
    has_work_.wait(lock, [&] { return closing_ || finished < queued_; });
    if (finished == queued_) return;

    const Work& work = ring_[finished % kRingSize];
    const auto* record = std::get_if<Record>(&work);
    if (record != nullptr) {
      *record->time = std::chrono::steady_clock::now();
    } else if (const auto* point = std::get_if<StreamPoint>(&work)) {
      point->sleep_until_reached(lock);
    } else if (!group_.failure) {
      lock.unlock();
      pause_at_random(finished);
      const std::exception_ptr failure = perform(work);
      lock.lock();
      if (!group_.failure) group_.failure = failure;
    }
    ++finished;

    // A woken thread takes a core from the kernels, so wake only those who may be able to go on.
    if (record != nullptr || finished == queued_ || finished % (kRingSize / 2) == 0) {
      progress_->advanced.notify_all();
    }
  }
}

// Mostly no pause, and now and then one long enough for the other streams to run well ahead.
void CpuStream::pause_at_random(uint64_t index) const {
  if (!disturbance_key_) return;
  const uint64_t bits = random_bits(*disturbance_key_, index);
  if (bits % 8 != 0) return;
  const uint64_t longest_microseconds = bits % 64 == 0 ? 3000 : 200;
  std::this_thread::sleep_for(std::chrono::microseconds((bits >> 8) % longest_microseconds));
}

std::exception_ptr CpuStream::perform(const Work& work) {
  try {
    if (const auto* launch = std::get_if<Launch>(&work)) {
      kernels_.run(launch->op, launch->scratch);
    } else if (const auto* function = std::get_if<Call>(&work)) {
      (*function)();
    } else {
      const Copy& copy = std::get<Copy>(work);
      std::memmove(copy.to, copy.from, copy.bytes);
    }
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace strata::cpu
