#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <mutex>
#include <string>
#include <string_view>

#include "engine/observer.h"

namespace strata::launcher {

// Shows a job's progress. A terminal gets a live last line; a log gets only whole, plain lines.
class Console : public engine::Observer {
 public:
  struct Display {
    std::function<int64_t()> columns;  // the terminal's present width, or 0 for a log
    std::function<double()> seconds;   // a steady clock

    static Display of_descriptor(int descriptor);
  };

  Console(std::ostream& out, std::ostream& notices, Display display);
  ~Console() override;

  void fact(std::string_view topic, std::string_view text) override;
  void notice(std::string_view text) override;
  void failure(std::string_view text) override;
  void progress(std::string_view task, int64_t done_bytes, int64_t total_bytes) override;
  void step_finished(const engine::StepMetrics& metrics) override;
  void evaluated(int64_t step, const engine::Evaluation& evaluation) override;

 private:
  void print_line(std::ostream& stream, std::string_view line);
  void show_live(std::string_view line);
  void clear_live();

  std::ostream& out_;
  std::ostream& notices_;
  Display display_;
  std::mutex mutex_;
  bool has_live_line_ = false;
  double live_at_;  // when the live line was last drawn, and a lasting line last printed
  double line_at_;

  std::string task_;
  double task_started_at_ = 0;

  int64_t steps_seen_ = 0;
  double usual_step_seconds_ = 0;
};

}  // namespace strata::launcher
