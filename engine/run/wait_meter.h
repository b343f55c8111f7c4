#pragma once

#include <memory>
#include <vector>

#include "core/device.h"
#include "engine/observer.h"

namespace strata::engine {

// Times the gaps in a stream, between a mark after one action and a mark just before the next.
class WaitMeter {
 public:
  explicit WaitMeter(Device& device) : device_(device) {}

  void open(Stream& stream) {
    if (count_ == gaps_.size())
      gaps_.push_back({device_.create_event(Timing::timed), device_.create_event(Timing::timed)});
    stream.record(*gaps_[count_].start);
  }

  void close(Stream& stream, WaitCause cause) {
    Gap& gap = gaps_[count_++];
    gap.cause = cause;
    stream.record(*gap.end);
  }

  // Sleeps until the stream has passed all gaps.
  void synchronize() {
    if (count_ > 0) gaps_[count_ - 1].end->synchronize();
  }

  // Of the gaps since the last call, all of which the stream has passed.
  WaitSeconds take() {
    WaitSeconds seconds = {};
    for (size_t i = 0; i < count_; ++i)
      seconds[static_cast<int>(gaps_[i].cause)] += gaps_[i].end->seconds_since(*gaps_[i].start);
    count_ = 0;
    return seconds;
  }

 private:
  struct Gap {
    std::unique_ptr<Event> start, end;
    WaitCause cause = WaitCause::link;
  };

  Device& device_;
  std::vector<Gap> gaps_;
  size_t count_ = 0;
};

}  // namespace strata::engine
