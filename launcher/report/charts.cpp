#include "launcher/report/charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "launcher/terminal_text.h"

namespace strata::launcher::report {
namespace {

constexpr double kWideWidth = 1100;  // of the pictures that span the page

// Takes values to pixels.
struct Axis {
  double low = 0, high = 1;
  double first_pixel = 0, last_pixel = 1;

  double operator()(double value) const {
    return first_pixel + (value - low) / (high - low) * (last_pixel - first_pixel);
  }

  // About five round values.
  std::vector<double> ticks(double least_step = 0) const {
    const double rough = (high - low) / 6, power = std::pow(10, std::floor(std::log10(rough)));
    const double step = std::max(least_step, power * (rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10));
    std::vector<double> values;
    for (int i = 0; i < 8; ++i) {
      if (const double value = (std::ceil(low / step) + i) * step; value <= high)
        values.push_back(value + 0.0);
    }
    return values;
  }
};

std::string print_tick(double value) {
  return std::abs(value) >= 1e4 && std::abs(value) < 1e15 && std::fmod(value, 1000) == 0
             ? fmt::format("{:.12g}k", value / 1000)
             : fmt::format("{:.7g}", value);
}

std::string open_picture(double width, double height, std::string_view title) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", width, height, escape(title));
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, escape(text));
}

std::string rule(double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<path class="grid" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", x1, y1, x2, y2);
}

std::string box(size_t colour, double x, double y, double width, double height, std::string_view hint) {
  return fmt::format(
      R"(<rect class="c{}" x="{:.1f}" y="{}" width="{:.1f}" height="{}"><title>{}</title></rect>)", colour, x,
      y, width, height, escape(hint));
}

Curve drawable(Curve curve) {
  std::erase_if(curve, [](const Point& point) { return !(std::abs(point.value) < 1e300); });
  return curve;
}

Axis axis_over(const Curve& points, double Point::*member, double margin, double first_pixel,
               double last_pixel) {
  const auto [least, most] = std::ranges::minmax(points, {}, member);
  const double low = least.*member, high = most.*member;
  const bool is_flat = high - low <= std::max(std::abs(high) * 1e-6, 1e-290);
  const double room = is_flat ? (std::abs(high) < 1e-290 ? 1 : std::abs(high) / 10) : (high - low) * margin;
  return {low - room, high + room, first_pixel, last_pixel};
}

std::string draw_line(const Curve& curve, const Axis& x, const Axis& y) {
  constexpr size_t kMostPoints = 400;
  const size_t run = (curve.size() + kMostPoints - 1) / kMostPoints;
  std::string line, band;
  for (size_t first = 0; first < curve.size(); first += run) {
    const size_t count = std::min(run, curve.size() - first);
    Point mean;
    double least = curve[first].value, most = least;
    for (size_t i = first; i < first + count; ++i) {
      mean = {mean.step + curve[i].step / static_cast<double>(count),
              mean.value + curve[i].value / static_cast<double>(count)};
      least = std::min(least, curve[i].value);
      most = std::max(most, curve[i].value);
    }
    line += fmt::format("{}{:.1f} {:.1f}", first == 0 ? 'M' : 'L', x(mean.step), y(mean.value));
    if (count > 1) band += fmt::format("M{:.1f} {:.1f}V{:.1f}", x(mean.step), y(least), y(most));
  }
  // "h0" gives a single point its round cap.
  return curve.empty()
             ? ""
             : fmt::format(R"(<path class="band" d="{}"/><path class="line" d="{}h0"/>)", band, line);
}

constexpr std::array kActionClasses = {"forward",       "backward",      "update", "recomputation",
                                       "between ranks", "between tiers", "other"};

size_t class_of(std::string_view kind) {
  const auto has = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(
        words, [&](std::string_view word) { return kind.find(word) != std::string_view::npos; });
  };
  if (kind.starts_with("forward")) return 0;
  if (has({"backward"})) return 1;
  if (has({"update"})) return 2;
  if (has({"recompute", "restore"})) return 3;
  if (has({"gather", "reduce", "exchange", "fence"})) return 4;
  return has({"load", "store", "read", "write", "snapshot"}) ? 5 : 6;
}

// An action that ends in the same pixel as the one before is left out, which bounds the page's size.
std::string draw_lane(const Lane& lane, const Axis& x, double top) {
  std::string boxes;
  double last_right = -1;
  for (const Span& span : lane.spans) {
    const double left = x(std::max(span.start_seconds, x.low)),
                 right = x(std::min(span.start_seconds + span.seconds, x.high));
    if (std::abs(right - last_right) < 1) continue;
    last_right = right;
    boxes += box(class_of(span.kind), left, top, std::max(right - left - 0.3, 0.7), 16,
                 fmt::format("{}: {:.3f} ms", span.name, span.seconds * 1e3));
  }
  return boxes;
}

}  // namespace

std::string escape(std::string_view text) {
  std::string safe;
  for (const char letter : neutralize(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string draw_legend(const std::vector<std::string_view>& names) {
  std::string items;
  for (size_t i = 0; i < names.size(); ++i)
    items += fmt::format(R"(<span><i class="c{}"></i>{}</span>)", i, escape(names[i]));
  return fmt::format(R"(<p class="legend">{}</p>)", items);
}

std::string draw_curve(std::string_view title, const Curve& curve, const Curve& marks) {
  constexpr double kWidth = 540, kHeight = 210;
  const Curve line = drawable(curve), dots = drawable(marks);
  Curve all = line;
  all.insert(all.end(), dots.begin(), dots.end());
  if (all.empty()) return "<p>No finite value is recorded.</p>";
  const Axis x = axis_over(all, &Point::step, 0, 58, kWidth - 20),
             y = axis_over(all, &Point::value, 0.06, kHeight - 24, 8);

  std::string picture = open_picture(kWidth, kHeight, title);
  for (const double value : y.ticks())
    picture += rule(x.first_pixel, y(value), x.last_pixel, y(value)) +
               label(x.first_pixel - 8, y(value) + 4, "end", print_tick(value));
  for (const double step : x.ticks(1)) picture += label(x(step), kHeight - 6, "middle", print_tick(step));
  picture += label(4, kHeight - 6, "start", "step") + draw_line(line, x, y);
  double last = -10;
  for (const Point& dot : dots) {
    if (&dot != &dots.back() && x(dot.step) - last < 2) continue;
    last = x(dot.step);
    picture += fmt::format(
        R"(<circle class="c1" cx="{:.1f}" cy="{:.1f}" r="3.5"><title>step {:.0f}: {:.4f}</title></circle>)",
        last, y(dot.value), dot.step, dot.value);
  }
  return picture + "</svg>";
}

std::string draw_memory(const std::vector<TierUse>& tiers) {
  const Axis x = {0, std::ranges::max(tiers, {}, &TierUse::total).total(), 170, kWideWidth - 90};
  std::string picture = open_picture(kWideWidth, 28 * static_cast<double>(tiers.size()), "Memory");
  double top = 3;
  for (const TierUse& use : tiers) {
    picture += label(x.first_pixel - 8, top + 15, "end", fmt::format("rank {}, {}", use.rank, use.tier));
    double before = 0;
    for (size_t part = 0; part < use.bytes.size(); before += use.bytes[part++]) {
      picture += box(
          part, x(before), top, x(before + use.bytes[part]) - x(before), 22,
          fmt::format("{}: {}", TierUse::kParts[part], format_bytes(static_cast<int64_t>(use.bytes[part]))));
    }
    picture += label(x(before) + 8, top + 15, "start", format_bytes(static_cast<int64_t>(before)));
    top += 28;
  }
  return draw_legend({"weights", "gradients", "optimizer state", "activations and buffers"}) + picture +
         "</svg>";
}

std::string draw_timeline(const Timeline& timeline) {
  const Axis x = {0, timeline.seconds, 170, kWideWidth - 30};
  const double bottom = 20 * static_cast<double>(timeline.lanes.size());
  std::string picture = open_picture(kWideWidth, bottom + 22, "Timeline");
  for (const double seconds : x.ticks())
    picture += rule(x(seconds), 0, x(seconds), bottom) +
               label(x(seconds), bottom + 16, "middle", fmt::format("{:.6g} ms", seconds * 1e3));
  double top = 2;
  for (const Lane& lane : timeline.lanes) {
    picture += label(x.first_pixel - 8, top + 12, "end", lane.name) + draw_lane(lane, x, top);
    top += 20;
  }
  return draw_legend({kActionClasses.begin(), kActionClasses.end()}) + picture + "</svg>";
}

}  // namespace strata::launcher::report
