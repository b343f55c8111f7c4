#include "planner/cluster/quantities.h"

#include <fmt/core.h>

#include <span>

#include "core/text.h"
#include "job/scalars.h"

namespace strata::planner {
namespace {

struct Unit {
  std::string_view name;
  double scale;
};

constexpr Unit kPrefixes[] = {{"ki", 0x1p10}, {"mi", 0x1p20}, {"gi", 0x1p30}, {"ti", 0x1p40}, {"k", 1e3},
                              {"m", 1e6},     {"g", 1e9},     {"t", 1e12},    {"p", 1e15}};
constexpr Unit kByteRateUnits[] = {{"B/s", 1},        {"Bps", 1},     {"bit/s", 0.125}, {"Bit/s", 0.125},
                                   {"bits/s", 0.125}, {"bit", 0.125}, {"b/s", 0.125},   {"bps", 0.125}};
constexpr Unit kFlopRateUnits[] = {{"flop/s", 1}, {"flops", 1}};
constexpr Unit kLatencyUnits[] = {{"ns", 1e-9},      {"us", 1e-6}, {"\u00b5s", 1e-6},
                                  {"\u03bcs", 1e-6}, {"ms", 1e-3}, {"s", 1}};

// Takes the first of `units` that ends the text off it, with the spaces before.
std::optional<double> take_unit(std::string_view& text, std::span<const Unit> units) {
  for (const Unit& unit : units) {
    if (!text.ends_with(unit.name)) continue;
    text.remove_suffix(unit.name.size());
    while (text.ends_with(' ')) text.remove_suffix(1);
    return unit.scale;
  }
  return {};
}

std::optional<double> scaled(std::string_view number, std::optional<double> unit) {
  const std::optional<double> amount = job::parse_real(number);
  return amount && unit ? std::optional(*amount * *unit) : std::nullopt;
}

std::optional<double> parse_with_prefix(std::string_view text, std::optional<double> unit) {
  const std::string lower = to_lower(text);
  std::string_view number = lower;
  const double prefix = take_unit(number, kPrefixes).value_or(1);
  return unit ? scaled(number, prefix * *unit) : std::nullopt;
}

std::string print_with_prefix(double value) {
  for (const Unit& prefix : {Unit{"T", 1e12}, {"G", 1e9}, {"M", 1e6}}) {
    if (value >= prefix.scale) return fmt::format("{:.4g}{}", value / prefix.scale, prefix.name);
  }
  return fmt::format("{:.4g}k", value / 1e3);
}

}  // namespace

std::optional<double> parse_byte_rate(std::string_view text) {
  if (text.ends_with("b/s") && to_lower(text) == text) return {};
  const std::optional<double> unit = take_unit(text, kByteRateUnits);
  return parse_with_prefix(text, unit);
}

std::optional<double> parse_flop_rate(std::string_view text) {
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  const std::optional<double> unit = take_unit(rest, kFlopRateUnits);
  return parse_with_prefix(rest, unit);
}

std::optional<double> parse_latency(std::string_view text) {
  const std::optional<double> unit = take_unit(text, kLatencyUnits);
  return scaled(text, unit);
}

std::string print_byte_rate(double rate) {
  return print_with_prefix(rate) + "B/s";
}

std::string print_flop_rate(double rate) {
  return print_with_prefix(rate) + "FLOP/s";
}

std::string print_latency(double seconds) {
  return seconds < 1e-3 ? fmt::format("{:.4g}us", seconds * 1e6) : fmt::format("{:.4g}ms", seconds * 1e3);
}

}  // namespace strata::planner
