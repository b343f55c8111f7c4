#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/observer.h"

namespace strata::engine {

// The newest values of a run.
struct Gauges {
  std::optional<StepMetrics> step;
  std::optional<Evaluation> held_out;
  int64_t tokens = 0;  // this and the next count from the start of the process
  int64_t skipped_steps = 0;
  double unix_seconds = 0;  // when the step ended
};

// In Prometheus's text format, with `run` as a label of each sample.
std::string to_prometheus_text(const Gauges& gauges, std::string_view run);

}  // namespace strata::engine
