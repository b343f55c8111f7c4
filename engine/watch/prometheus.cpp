#include <fmt/core.h>

#include <cmath>

#include "core/json.h"
#include "engine/watch/dashboards.h"

namespace strata::engine {
namespace {

std::string escape_label(std::string_view text) {
  // A way through JSON replaces the bytes that are not UTF-8, for which a collector drops the whole file.
  const Json valid = Json::parse(Json(std::string(text)).dump(), "a label");
  std::string label;
  for (const char letter : *valid.string()) {
    if (letter == '\\' || letter == '"' || letter == '\n') label += '\\';
    label += letter == '\n' ? 'n' : letter;
  }
  return label;
}

std::string print_sample(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return fmt::format("{}", value);
}

}  // namespace

std::string to_prometheus_text(const Gauges& gauges, std::string_view run) {
  const std::string label = escape_label(run);
  std::string text;
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    text += fmt::format("# HELP strata_{0} {1}\n# TYPE strata_{0} {2}\nstrata_{0}{{run=\"{3}\"}} {4}\n", name,
                        help, name.ends_with("_total") ? "counter" : "gauge", label,
                        print_sample(static_cast<double>(value)));
  };
  if (const auto& step = gauges.step) {
    add("step", step->step, "The last step taken, from 1.");
    add("planned_steps", step->total_steps, "The steps of the whole run.");
    add("step_timestamp_seconds", gauges.unix_seconds, "When that step ended.");
    add("step_duration_seconds", step->step_seconds, "How long it took.");
    add("loss", step->loss, "The mean over its target tokens.");
    add("grad_norm", step->grad_norm, "Before clipping.");
    add("learning_rate", step->lr, "The rate of that step.");
    add("epoch", step->epoch, "Epochs done.");
    add("tokens_per_second", step->tokens_per_second, "Over that step.");
    add("flops_per_second", step->flops_per_second, "Over that step, without recomputation.");
    add("tokens_total", gauges.tokens, "Tokens since the process started.");
    add("skipped_steps_total", gauges.skipped_steps, "Steps skipped since the process started.");
  }
  if (gauges.held_out) add("eval_loss", gauges.held_out->loss, "The newest held-out loss.");
  if (!gauges.held_out || gauges.held_out->sets.empty()) return text;
  text += "# HELP strata_eval_set_loss That of each named set.\n# TYPE strata_eval_set_loss gauge\n";
  for (const Evaluation& set : gauges.held_out->sets) {
    text += fmt::format("strata_eval_set_loss{{run=\"{}\",set=\"{}\"}} {}\n", label, escape_label(set.name),
                        print_sample(set.loss));
  }
  return text;
}

}  // namespace strata::engine
