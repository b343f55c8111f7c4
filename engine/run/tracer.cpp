#include "engine/run/tracer.h"

#include <set>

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
  const int64_t rank = ranks_.rank();
  std::string events;
  const auto add = [&](const Json& event) {
    events += (events.empty() && rank == 0 ? "" : ",\n") + event.dump();
  };
  const auto name_row = [&](const char* kind, int64_t stream, std::string_view name) {
    add(Json::Object{{"name", kind},
                     {"ph", "M"},
                     {"pid", rank},
                     {"tid", stream},
                     {"args", Json::Object{{"name", std::string(name)}}}});
  };
  name_row("process_name", 0, ranks_.describe(ranks_.rank()));
  std::set<StreamKind> named;
  for (const Timed& span : timed_) {
    const Action& action = *span.action;
    const auto stream = static_cast<int64_t>(action.stream);
    if (named.insert(action.stream).second) name_row("thread_name", stream, name_of(action.stream));
    add(Json::Object{{"name", to_text(action)},
                     {"cat", std::string(name_of(action.kind))},
                     {"ph", "X"},
                     {"pid", rank},
                     {"tid", stream},
                     {"ts", 1e6 * span.start_seconds},
                     {"dur", 1e6 * span.seconds}});
  }

  std::string trace = "{\"traceEvents\": [\n";
  for (const std::string& part : ranks_.group().gather(events)) trace += part;
  return trace + "\n]}\n";
}

}  // namespace strata::engine
