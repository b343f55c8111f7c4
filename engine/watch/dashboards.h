#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/file.h"
#include "engine/observer.h"

namespace strata::engine {

// A new TensorBoard event file in `folder`. Each call reaches the file whole, in one write.
class EventFile {
 public:
  // It supersedes what the folder's earlier files hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add_scalars(int64_t step, std::initializer_list<std::pair<const char*, double>> scalars);

 private:
  void append(std::string_view event);

  File file_;
};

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
  void start_writing_gauges();
  void finish_writing_gauges();

  std::filesystem::path folder_;
  Reporter& reporter_;
  std::function<bool()> owns_folder_;
  bool has_failed_ = false;
  std::optional<EventFile> events_;
  Gauges gauges_;
  double gauges_written_at_ = 0;  // as Gauges::unix_seconds
  std::future<void> writing_;     // last, as its destructor waits
};

}  // namespace strata::engine
