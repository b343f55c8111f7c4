#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "core/cpu/kernels.h"
#include "core/device.h"

namespace strata::cpu {

// What the streams and events of one device share. After a failure every stream skips its work but still
// counts it off, so each waiter wakes, and finds the failure.
struct StreamGroup {
  std::mutex mutex;  // guards all state of the group's streams and events
  std::exception_ptr failure;
};

// How far a stream has got. Events keep it alive after the stream is gone.
struct Progress {
  uint64_t finished = 0;
  std::condition_variable advanced;
};

// The moment a stream has finished its first `count` pieces of work.
struct StreamPoint {
  std::shared_ptr<Progress> progress;  // null: always reached
  uint64_t count = 0;

  void sleep_until_reached(std::unique_lock<std::mutex>& lock) const;
};

using TimePoint = std::chrono::steady_clock::time_point;

class CpuEvent final : public Event {
 public:
  explicit CpuEvent(StreamGroup& group) : group_(group) {}

  void synchronize() override;
  double seconds_since(const Event& earlier) const override;

 private:
  friend class CpuStream;

  StreamGroup& group_;
  StreamPoint point_;
  std::shared_ptr<TimePoint> time_ = std::make_shared<TimePoint>();  // a queued record may outlive the event
};

// A thread that works through a fixed ring. Queueing sleeps while the ring is full.
class CpuStream final : public Stream {
 public:
  CpuStream(StreamGroup& group, int threads, Bf16Products bf16_products,
            std::optional<uint64_t> disturbance_key);
  ~CpuStream() override;

  void launch(const Op& op) override;
  void set_scratch(std::span<std::byte> scratch) override { scratch_ = scratch; }
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override;
  void record(Event& event) override;
  void wait(const Event& event) override;
  void synchronize() override;

  // Runs on the stream's thread, in its turn. What it throws fails the device.
  using Call = std::function<void()>;
  void call(Call function);

 private:
  struct Launch {
    Op op;
    std::span<std::byte> scratch;
  };
  struct Copy {
    const std::byte* from;
    std::byte* to;
    int64_t bytes;
  };
  struct Record {
    std::shared_ptr<TimePoint> time;
  };
  using Work = std::variant<Record, StreamPoint, Launch, Copy, Call>;

  void push(Work work, std::unique_lock<std::mutex>& lock);
  void serve();
  void pause_at_random(uint64_t index) const;
  std::exception_ptr perform(const Work& work);

  StreamGroup& group_;
  Kernels kernels_;
  std::optional<uint64_t> disturbance_key_;
  std::span<std::byte> scratch_;
  std::vector<Work> ring_;
  uint64_t queued_ = 0;
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::condition_variable has_work_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace strata::cpu
