#include "launcher/console.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <ostream>

#include "core/text.h"
#include "launcher/terminal_text.h"

namespace strata::launcher {
namespace {

constexpr double kRedrawSeconds = 0.1;
constexpr double kLogSeconds = 10;       // a log is silent for no longer, if anything happens
constexpr double kQuickTaskSeconds = 1;  // a quicker task leaves no line
constexpr int64_t kLinesPerRun = 20;
constexpr int64_t kAveragedSteps = 20;

std::string topic_line(std::string_view topic, std::string_view text) {
  return fmt::format("{:<9} {}", neutralize_line(topic), neutralize_line(text));
}

std::string bar(int64_t done, int64_t total) {
  constexpr int kWidth = 16;
  const double share = std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0);
  return fmt::format("[{:<{}}]", std::string(static_cast<size_t>(share * kWidth), '#'), kWidth);
}

// Empty for less than a fiftieth of the step.
std::string describe_waits(const engine::StepMetrics& metrics) {
  constexpr std::string_view kCauses[engine::kWaitCauseCount] = {"copies",      "disk",       "host update",
                                                                 "other ranks", "checkpoint", "data"};
  const double seconds = std::accumulate(metrics.waits.begin(), metrics.waits.end(), 0.0);
  if (seconds * 50 <= metrics.step_seconds) return "";
  const auto longest = std::max_element(metrics.waits.begin(), metrics.waits.end()) - metrics.waits.begin();
  return fmt::format("  waited {:.0f}% ({})", 100 * seconds / metrics.step_seconds, kCauses[longest]);
}

}  // namespace

Console::Display Console::Display::of_descriptor(int descriptor) {
  const char* type = std::getenv("TERM");
  const bool is_terminal = ::isatty(descriptor) != 0 && (type == nullptr || std::string_view(type) != "dumb");
  const auto columns = [descriptor, is_terminal]() -> int64_t {
    if (!is_terminal) return 0;
    winsize size{};
    return ::ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
  };
  const auto seconds = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  return {columns, seconds};
}

Console::Console(std::ostream& out, std::ostream& notices, Display display)
    : out_(out),
      notices_(notices),
      display_(std::move(display)),
      live_at_(display_.seconds()),
      line_at_(live_at_) {}

Console::~Console() {
  clear_live();
}

void Console::fact(std::string_view topic, std::string_view text) {
  const std::lock_guard lock(mutex_);
  print_line(out_, topic_line(topic, text));
}

void Console::notice(std::string_view text) {
  const std::lock_guard lock(mutex_);
  print_line(notices_, topic_line("notice", text));
}

void Console::failure(std::string_view text) {
  const std::lock_guard lock(mutex_);
  print_line(notices_, "error: " + neutralize(text));
}

void Console::progress(std::string_view task, int64_t done_bytes, int64_t total_bytes) {
  const std::lock_guard lock(mutex_);
  const double now = display_.seconds();
  if (task != task_) {
    task_ = task;
    task_started_at_ = now;
  }
  const std::string name = neutralize_line(task);
  if (done_bytes == total_bytes) {
    const double seconds = now - task_started_at_;
    clear_live();
    task_.clear();
    if (seconds < kQuickTaskSeconds) return;
    return print_line(out_,
                      fmt::format("{}: {} in {}", name, format_bytes(done_bytes), format_duration(seconds)));
  }
  const bool has_total = total_bytes > 0;
  const std::string amount = format_bytes(done_bytes) + (has_total ? " of " + format_bytes(total_bytes) : "");
  if (display_.columns() > 0) {
    show_live(fmt::format("{}{}  {}", has_total ? bar(done_bytes, total_bytes) + " " : "", amount, name));
  } else if (now - line_at_ >= kLogSeconds) {
    print_line(out_, fmt::format("{}: {}", name, amount));
  }
}

void Console::step_finished(const engine::StepMetrics& metrics) {
  const std::lock_guard lock(mutex_);
  // The first step also builds kernels and touches memory, so the second replaces it.
  const auto weight = static_cast<double>(std::clamp<int64_t>(steps_seen_++, 1, kAveragedSteps));
  usual_step_seconds_ += (metrics.step_seconds - usual_step_seconds_) / weight;

  const std::string total = std::to_string(metrics.total_steps);
  const int64_t steps_left = metrics.total_steps - metrics.step;
  std::string line =
      fmt::format("step {:>{}}/{}  loss {:7.4f}  lr {:.2e}  {:>6} tokens/s", metrics.step, total.size(),
                  total, metrics.loss, metrics.lr, format_count(std::llround(metrics.tokens_per_second)));
  if (steps_left > 0) {
    line += fmt::format("  {} left", format_duration(static_cast<double>(steps_left) * usual_step_seconds_));
  }
  line += describe_waits(metrics);
  if (metrics.skipped) line += "  skipped: not finite";

  const bool is_live = display_.columns() > 0;
  const int64_t stride = std::max<int64_t>(1, metrics.total_steps / kLinesPerRun);
  const bool is_milestone =
      steps_seen_ == 1 || steps_left == 0 || metrics.step % stride == 0 || metrics.skipped;
  if (is_milestone || (!is_live && display_.seconds() - line_at_ >= kLogSeconds)) {
    print_line(out_, line);
  } else if (is_live) {
    show_live(line);
  }
}

void Console::evaluated(int64_t step, const engine::Evaluation& evaluation) {
  fact("held out", fmt::format("loss {:.4f}, perplexity {:.2f}, {}", evaluation.loss, evaluation.perplexity,
                               step == 0 ? "before training" : fmt::format("after step {}", step)));
  for (const engine::Evaluation& set : evaluation.sets)
    fact("held out", fmt::format("{}: loss {:.4f}, perplexity {:.2f}", set.name, set.loss, set.perplexity));
}

void Console::print_line(std::ostream& stream, std::string_view line) {
  clear_live();
  stream << fmt::format("{}\n", line) << std::flush;  // one write, so that streams do not mix within a line
  line_at_ = display_.seconds();
}

void Console::show_live(std::string_view line) {
  const double now = display_.seconds();
  if (has_live_line_ && now - live_at_ < kRedrawSeconds) return;
  // A line that wrapped could not be erased.
  out_ << '\r' << fit_columns(line, display_.columns() - 1) << "\x1b[K" << std::flush;
  has_live_line_ = true;
  live_at_ = now;
}

void Console::clear_live() {
  if (has_live_line_) out_ << "\r\x1b[K" << std::flush;
  has_live_line_ = false;
}

}  // namespace strata::launcher
