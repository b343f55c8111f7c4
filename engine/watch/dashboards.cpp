#include "engine/watch/dashboards.h"

#include <algorithm>
#include <cmath>

#include "core/clock.h"
#include "core/error.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr double kGaugeSeconds = 1;  // quicker steps share a write

}  // namespace

Dashboards::Dashboards(const fs::path& run_folder, int64_t steps_done, Reporter& reporter,
                       std::function<bool()> owns_folder)
    : folder_(fs::absolute(run_folder).lexically_normal()),
      reporter_(reporter),
      owns_folder_(std::move(owns_folder)) {
  attempt([&] { events_.emplace(folder_ / "tensorboard", steps_done == 0 ? 0 : steps_done + 1); });
}

Dashboards::~Dashboards() {
  attempt([&] {
    start_writing_gauges();
    finish_writing_gauges();
  });
}

// The tags are those of `transformers`' Trainer where it has one, so that runs of both share a chart.
void Dashboards::add(const StepMetrics& metrics) {
  gauges_.step = metrics;
  gauges_.tokens += metrics.tokens;
  gauges_.skipped_steps += metrics.skipped ? 1 : 0;
  gauges_.unix_seconds = unix_seconds();
  attempt([&] {
    events_->add_scalars(metrics.step, {{"train/loss", metrics.loss},
                                        {"train/grad_norm", metrics.grad_norm},
                                        {"train/learning_rate", metrics.lr},
                                        {"train/epoch", metrics.epoch},
                                        {"speed/tokens_per_second", metrics.tokens_per_second},
                                        {"speed/flops_per_second", metrics.flops_per_second},
                                        {"speed/step_seconds", metrics.step_seconds}});
    if (const auto& layers = metrics.routing.layers; !layers.empty()) {
      events_->add_scalars(metrics.step,
                           {{"train/router_loss", metrics.routing.loss},
                            {"train/expert_load", std::ranges::max(layers, {}, &Routing::Layer::load).load}});
    }
    if (std::abs(gauges_.unix_seconds - gauges_written_at_) >= kGaugeSeconds) start_writing_gauges();
  });
}

void Dashboards::add(int64_t step, const Evaluation& evaluation) {
  gauges_.held_out = evaluation;
  attempt([&] {
    events_->add_scalars(step, {{"eval/loss", evaluation.loss}, {"eval/perplexity", evaluation.perplexity}});
    for (const Evaluation& set : evaluation.sets)
      events_->add_scalars(step, {{fmt::format("eval/{}_loss", set.name).c_str(), set.loss}});
    start_writing_gauges();
  });
}

void Dashboards::attempt(const std::function<void()>& write) {
  if (has_failed_) return;
  try {
    write();
  } catch (const std::exception& error) {
    has_failed_ = true;
    reporter_.notice(fmt::format("{} Training goes on without tensorboard/ and metrics.prom.", error.what()));
  }
}

// A collector never sees half a file. It is written while the next step runs, and is not synced.
void Dashboards::start_writing_gauges() {
  finish_writing_gauges();
  // An earlier start's file stays until there is a step, so that a run that keeps failing looks stalled.
  if (!gauges_.step) return;
  writing_ = std::async(std::launch::async, [this, text = to_prometheus_text(gauges_, folder_.string())] {
    if (!owns_folder_()) return;
    const fs::path path = folder_ / "metrics.prom", partial = folder_ / "metrics.prom.partial";
    File::create(partial).write(text);
    std::error_code error;
    fs::rename(partial, path, error);
    if (error) throw Error("{}: cannot write: {}.", path.string(), error.message());
  });
  gauges_written_at_ = gauges_.unix_seconds;
}

void Dashboards::finish_writing_gauges() {
  if (writing_.valid()) writing_.get();
}

}  // namespace strata::engine
