#pragma once

// A run folder's events.jsonl: the run's starts and ends, and what went wrong. docs/recovery.md lists the
// fields.

#include <filesystem>
#include <string>
#include <vector>

#include "core/clock.h"
#include "core/json.h"
#include "core/vitals.h"

namespace strata::engine {

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kStopFile = "STOP";

struct RunEvent {
  std::string kind;
  double time = 0;  // Unix seconds
  Json line;

  double number(std::string_view field, double absent = 0) const;
  std::string text(std::string_view field) const;
};

// Any process may append. A line that cannot be written is dropped, as it must not end the run or hide its
// error.
class EventLog {
 public:
  explicit EventLog(std::filesystem::path run_folder) : folder_(std::move(run_folder)) {}

  // Lines that a crash has torn are left out.
  std::vector<RunEvent> read() const;

  // Of the last whole line of metrics.jsonl, or 0.
  int64_t last_step() const;

  // The median of the last steps, or 0. A run's first step applies no update, and warms everything up.
  double usual_step_seconds() const;

  // The time in the steps that were kept, over the time from each start to its stop, failures included. A run
  // without an end counts to its last sign of life, or `until` then.
  double training_share(double until = 0) const;

  void add(std::string_view kind, const Json::Object& fields, double time = unix_seconds()) const;
  void add_failure(const Failure& failure, double time = unix_seconds()) const;

  // Before metrics.jsonl is cut back. Also notes a failure if the start before has no end.
  void add_start(int64_t step, int ranks, double began, const Json::Object& more = {}) const;

  void add_end(std::string_view kind, int64_t step, const std::string& cause) const;

 private:
  double last_sign_of_life() const;

  std::filesystem::path folder_;
};

}  // namespace strata::engine
