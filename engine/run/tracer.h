#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/ranks.h"
#include "engine/run/engine.h"

namespace strata::engine {

// Times each action that an engine's streams run, from its construction to `finish`. All ranks call both.
class Tracer : public ActionWatcher {
 public:
  // Keeps references to all three.
  Tracer(Device& device, Engine& engine, Ranks& ranks);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() override;

  void starts(const Action& action, Stream& stream) override;
  void ends(const Action& action, Stream& stream) override;
  void ran(const Action& action, Time start, Time end) override;

  // On the first rank: a Chrome trace, with a process for each rank and a thread for each stream. The ranks'
  // clocks start as they leave a barrier.
  std::string finish();

 private:
  struct Span {
    const Action* action;
    std::unique_ptr<Event> start, end;
  };

  std::unique_ptr<Event> mark(Stream& stream);

  Device& device_;
  Engine& engine_;
  Ranks& ranks_;
  std::unique_ptr<Event> origin_;
  Time host_origin_;
  std::vector<Span> spans_;
  std::mutex mutex_;  // guards timed_
  std::vector<TimedAction> timed_;
};

}  // namespace strata::engine
