#include "engine/run/tracer.h"

namespace strata::engine {

Tracer::Tracer(Device& device, Engine& engine, Ranks& ranks)
    : device_(device), engine_(engine), ranks_(ranks) {
  Stream& stream = engine.executor().idle_stream();
  ranks.group().barrier();
  origin_ = mark(stream);
  origin_->synchronize();
  host_origin_ = std::chrono::steady_clock::now();
  engine.executor().set_watcher(this);
}

// After a failure, threads of the host may still be about to call `ran`.
Tracer::~Tracer() {
  engine_.executor().set_watcher(nullptr);
  try {
    engine_.executor().idle_stream();
  } catch (const std::exception&) {
    return;  // the engine keeps it for whoever uses it next
  }
}

std::unique_ptr<Event> Tracer::mark(Stream& stream) {
  std::unique_ptr<Event> event = device_.create_event(Timing::timed);
  stream.record(*event);
  return event;
}

void Tracer::starts(const Action& action, Stream& stream) {
  spans_.push_back({&action, mark(stream)});
}

void Tracer::ends(const Action& /*action*/, Stream& stream) {
  spans_.back().end = mark(stream);
}

void Tracer::ran(const Action& action, Time start, Time end) {
  using Seconds = std::chrono::duration<double>;
  const std::lock_guard lock(mutex_);
  timed_.push_back({&action, Seconds(start - host_origin_).count(), Seconds(end - start).count()});
}

std::string Tracer::finish() {
  engine_.executor().set_watcher(nullptr);
  engine_.executor().idle_stream();
  for (const Span& span : spans_)
    timed_.push_back(
        {span.action, span.start->seconds_since(*origin_), span.end->seconds_since(*span.start)});
  const std::string own = trace_of_rank(ranks_.rank(), ranks_.describe(ranks_.rank()), timed_);
  return join_traces(ranks_.group().gather(own));
}

}  // namespace strata::engine
