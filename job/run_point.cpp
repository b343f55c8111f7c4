#include "job/run_point.h"

#include <fmt/core.h>

#include "core/text.h"

namespace strata::job {
namespace {

struct UnitName {
  std::string_view name;
  RunPoint::Unit unit;
  double most;
};

constexpr UnitName kUnitNames[] = {
    {"%", RunPoint::Unit::percent, 100},     {"tokens", RunPoint::Unit::tokens, 1e18},
    {"token", RunPoint::Unit::tokens, 1e18}, {"epochs", RunPoint::Unit::epochs, 1e12},
    {"epoch", RunPoint::Unit::epochs, 1e12}, {"steps", RunPoint::Unit::steps, 1e12},
    {"step", RunPoint::Unit::steps, 1e12},   {"", RunPoint::Unit::steps, 1e12}};

std::optional<RunPoint> parse_point(const std::string& text) {
  if (text == "epoch") return RunPoint(1, RunPoint::Unit::epochs);
  for (const auto& [name, unit, most] : kUnitNames) {
    if (!text.ends_with(name)) continue;
    std::string number = text.substr(0, text.size() - name.size());
    number.erase(number.find_last_not_of(' ') + 1);
    const bool is_whole = unit == RunPoint::Unit::steps || unit == RunPoint::Unit::tokens;
    const double amount =
        is_whole ? static_cast<double>(parse_whole(number).value_or(-1)) : parse_real(number).value_or(-1);
    if (amount < 0 || amount > most) return std::nullopt;
    return amount == 0 ? RunPoint() : RunPoint(amount, unit);
  }
  return std::nullopt;
}

}  // namespace

std::string to_text(const RunPoint& point) {
  if (point.unit == RunPoint::Unit::percent) return fmt::format("{}%", point.amount);
  if (point.unit == RunPoint::Unit::epochs)
    return point.amount == 1 ? "epoch" : fmt::format("{} epochs", point.amount);
  return fmt::format("{:.0f}{}", point.amount, point.unit == RunPoint::Unit::tokens ? " tokens" : "");
}

key_types::Format<RunPoint> key_types::run_point() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<RunPoint> {
    if (value.kind != Setting::Kind::scalar) return std::nullopt;
    return means_off(value) ? RunPoint() : parse_point(to_lower(value.text));
  };
  return {"steps, or 3%, 1e9 tokens, 0.5 epochs", parse,
          [](const RunPoint& point) { return Setting::bare(to_text(point)); }};
}

}  // namespace strata::job
