#pragma once

#include <array>
#include <memory>

#include "models/unit.h"

namespace strata::engine {

// Ties the side stream to the compute stream with events.
class EventSideStream final : public models::SideStream {
 public:
  // Keeps references to both streams.
  EventSideStream(Device& device, Stream& compute, Stream& side)
      : compute_(compute), side_(side), end_(device.create_event(Timing::untimed)) {
    for (auto& mark : marks_) mark = device.create_event(Timing::untimed);
  }

  Stream& stream() override { return side_; }

  void mark_next(int count) override {
    marked_ = 0;
    wanted_ = count;
  }
  void collective_starts() override {
    if (marked_ < wanted_) compute_.record(*marks_.at(marked_++));
  }
  void follow(int mark) override { side_.wait(*marks_.at(mark)); }
  void join() override {
    side_.record(*end_);
    compute_.wait(*end_);
  }

 private:
  Stream &compute_, &side_;
  std::array<std::unique_ptr<Event>, kMostMarks> marks_;
  std::unique_ptr<Event> end_;
  int marked_ = 0, wanted_ = 0;
};

}  // namespace strata::engine
