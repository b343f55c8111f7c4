#include "launcher/report/page.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "core/text.h"
#include "launcher/report/charts.h"
#include "launcher/terminal_text.h"

namespace strata::launcher::report {
namespace {

constexpr const char* kTimePattern = "%F %T UTC";

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2330; --faint: #5d6879; --rule: #e2e5ea }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1e232b; --ink: #e6e9ee; --faint: #9aa5b5; --rule: #333b47 }
}
body { margin: 0 auto; padding: 20px; max-width: 1140px; font: 14px/1.4 system-ui, sans-serif;
       background: var(--page); color: var(--ink) }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere }
h2 { margin: 0 0 6px; font-size: 15px }
p { margin: 2px 0 8px; color: var(--faint) }
dl { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 12px 0 16px }
dt { color: var(--faint) }
dd { margin: 0; font-size: 20px; font-weight: 600 }
main { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)) }
section { position: relative; padding: 12px 16px; overflow-x: auto; border: 1px solid var(--rule); border-radius: 8px;
          background: var(--card) }
.wide { grid-column: 1 / -1 }
.wide svg { min-width: 800px }
svg { display: block; width: 100% }
text { font-size: 12px; fill: var(--faint) }
.grid { stroke: var(--rule) }
.line, .band { fill: none; stroke: #3b7dd8; stroke-width: 1.6; stroke-linecap: round; stroke-linejoin: round }
.band { opacity: .25 }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 12px }
section:not(.wide) .legend { position: absolute; top: 12px; right: 16px }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px; background: var(--c) }
rect, circle { fill: var(--c) }
.c0 { --c: #3b7dd8 } .c1 { --c: #e8833a } .c2 { --c: #3aa676 } .c3 { --c: #9b7fd4 }
.c4 { --c: #d65780 } .c5 { --c: #c9a822 } .c6 { --c: #8a94a3 }
th, td { padding: 3px 32px 3px 0; text-align: left }
th { color: var(--faint); font-weight: normal }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
</style>
)";

std::string section(std::string_view title, std::string_view body, bool is_wide = false) {
  return fmt::format("<section{}><h2>{}</h2>{}</section>\n", is_wide ? R"( class="wide")" : "", escape(title),
                     body);
}

std::string whole_count(double count) {
  return format_count(std::llround(std::min(count, 0x1p62)));
}

std::string summarize(const RunRecord& run) {
  std::string items;
  const auto add = [&](std::string_view name, std::string_view value) {
    items += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  const auto last = [](const Curve& curve) {
    return std::isfinite(curve.back().value) ? fmt::format("{:.4f}", curve.back().value) : "not finite";
  };
  add("Steps", fmt::format("{:.0f}", run.loss.empty() ? 0 : run.loss.back().step));
  if (!run.loss.empty()) add("Last loss", last(run.loss));
  if (!run.held_out_loss.empty()) add("Held-out loss", last(run.held_out_loss));
  add("Tokens", whole_count(run.tokens));
  if (run.seconds > 0) {
    add("Time in steps", format_duration(std::min(run.seconds, 1e12)));
    add("Tokens a second", whole_count(run.tokens / run.seconds));
  }
  if (run.training_share > 0) add("Time training", fmt::format("{:.1f}%", 100 * run.training_share));
  if (run.skipped_steps > 0) add("Skipped steps", std::to_string(run.skipped_steps));
  return fmt::format("<dl>{}</dl>\n", items);
}

std::string show_timeline(const Timeline& timeline) {
  if (timeline.lanes.empty()) return "<p>Train with <code>--trace</code> to record one.</p>";
  const std::string rest =
      timeline.ranks_left_out == 0
          ? ""
          : fmt::format(" trace.json has {} more.", count_of(timeline.ranks_left_out, "rank"));
  return fmt::format("<p>Traced step {}, by stream. Point at an action for its name and time.{}</p>",
                     timeline.step, rest) +
         draw_timeline(timeline);
}

std::string list_loads(const Curve& loads) {
  std::string items;
  for (const auto& [layer, load] : loads)
    items += fmt::format("<div><dt>{:.0f}</dt><dd>{}</dd></div>", layer,
                         std::isfinite(load) ? fmt::format("{:.2f}", load) : "none");
  return fmt::format(
      "<p>The layers with experts, counted from 1, in the last step: the busiest one's tokens over the mean. "
      "1 is even, and the experts over those for each token is the worst.</p><dl>{}</dl>",
      items);
}

std::string list_checkpoints(const std::vector<SavedStep>& checkpoints) {
  if (checkpoints.empty()) return "<p>The run folder has none.</p>";
  std::string rows = "<tr><th>Name<th>Saved<th>Size<th>Ranks";
  for (const SavedStep& saved : checkpoints) {
    rows += "<tr><td>" + escape(saved.name);
    rows += saved.fault.empty()
                ? fmt::format("<td>{}<td>{}<td>{}", format_utc(saved.unix_seconds, kTimePattern),
                              format_bytes(saved.bytes), saved.ranks)
                : "<td colspan=3>" + escape(saved.fault);
  }
  return fmt::format("<table>{}</table>", rows);
}

std::string describe(const engine::RunEvent& event) {
  if (event.kind == "phase") return fmt::format("data.phases[{:.0f}] begins.", event.number("phase") - 1);
  if (event.kind != "start") return event.text("cause");
  std::string text = fmt::format("Ranks: {:.0f}.", event.number("ranks"));
  if (event.number("recovery_seconds", -1) < 0) return text;
  return fmt::format("{} Recovered in {:.1f} s. Steps lost: {:.0f}.", text, event.number("recovery_seconds"),
                     event.number("lost_steps"));
}

std::string list_events(std::span<const engine::RunEvent> events) {
  constexpr size_t kMostShown = 500;
  if (events.empty()) return "<p>None is recorded.</p>";
  std::string rows = "<tr><th>Time<th>Event<th>Step<th>";
  for (const engine::RunEvent& event : events.last(std::min(events.size(), kMostShown))) {
    const double step = event.number("step", -1);
    rows +=
        fmt::format("<tr><td>{}<td>{}<td>{}<td><pre>{}</pre>",
                    format_utc(static_cast<int64_t>(std::clamp(event.time, 0.0, 1e11)), kTimePattern),
                    escape(event.kind), step < 0 ? "" : fmt::format("{:.0f}", step), escape(describe(event)));
  }
  return fmt::format("{}<table>{}</table>",
                     events.size() > kMostShown ? "<p>The latest; events.jsonl has all.</p>" : "", rows);
}

}  // namespace

std::string make_page(const RunRecord& run) {
  const auto chart = [](std::string_view title, const Curve& curve) {
    return section(title, draw_curve(title, curve));
  };
  std::string page(kHead);
  page +=
      fmt::format("<title>{0} - Strata</title>\n<h1>{0}</h1>\n<p>{1}</p>\n", escape(run.name),
                  run.is_finished ? "A finished run." : "An unfinished run: it is going on, or was stopped.");
  page += summarize(run) + "<main>\n";
  page += section("Loss", (run.held_out_loss.empty() ? "" : draw_legend({"training", "held out"})) +
                              draw_curve("Loss", run.loss, run.held_out_loss));
  for (const auto& [name, curve] : run.losses_of_sets) page += chart("Held-out loss of " + name, curve);
  page += chart("Gradient norm", run.grad_norm) + chart("Learning rate", run.rate) +
          chart("Tokens a second", run.tokens_per_second);
  if (!run.layer_loads.empty()) {
    page += chart("Balancing loss", run.router_loss) + chart("Load of the busiest expert", run.worst_load);
    page += section("Load by layer", list_loads(run.layer_loads), true);
  }
  page += section("Memory",
                  run.memory.empty()
                      ? "<p>None is recorded.</p>"
                      : "<p>Each tier, on the rank that has the most in it.</p>" + draw_memory(run.memory),
                  true);
  page += section("One step", show_timeline(run.timeline), true);
  page += section("Checkpoints", list_checkpoints(run.checkpoints), true);
  page += section("Events", list_events(run.events), true);
  page += section("Job", fmt::format("<pre>{}</pre>", escape(run.job)), true);
  return page + "</main>\n</html>\n";
}

}  // namespace strata::launcher::report
