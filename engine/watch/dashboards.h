#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "engine/watch/event_file.h"
#include "engine/watch/prometheus.h"

namespace strata::engine {

// Keeps a run folder's tensorboard/ and metrics.prom up to date. Neither is worth a run, so a failure to
// write is a notice, after which both are left alone.
class Dashboards {
 public:
  // `steps_done` are those of the checkpoint that the run goes on from. `owns_folder` tells whether the
  // folder is still this run's.
  Dashboards(
      const std::filesystem::path& run_folder, int64_t steps_done, Reporter& reporter,
      std::function<bool()> owns_folder = [] { return true; });
  Dashboards(const Dashboards&) = delete;
  Dashboards& operator=(const Dashboards&) = delete;
  ~Dashboards();

  void add(const StepMetrics& metrics);
  void add(int64_t step, const Evaluation& evaluation);

 private:
  void attempt(const std::function<void()>& write);
  void write_gauges();

  std::filesystem::path folder_;
  Reporter& reporter_;
  std::function<bool()> owns_folder_;
  bool has_failed_ = false;
  std::optional<EventFile> events_;
  Gauges gauges_;
  double gauges_written_at_ = 0;  // as Gauges::unix_seconds
};

}  // namespace strata::engine
