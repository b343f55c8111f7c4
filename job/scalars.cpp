#include "job/scalars.h"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <cmath>
#include <span>

#include "core/text.h"

namespace strata::job {
namespace {

constexpr double kPastInt64 = 0x1p63;

struct Unit {
  std::string_view name;
  double scale;
};

// Binary units come first and largest first, which is the order that printing wants.
constexpr Unit kSizeUnits[] = {{"TiB", 0x1p40}, {"GiB", 0x1p30}, {"MiB", 0x1p20}, {"KiB", 0x1p10}, {"B", 1},
                               {"TB", 1e12},    {"GB", 1e9},     {"MB", 1e6},     {"kB", 1e3}};
constexpr Unit kTimeUnits[] = {{"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}};

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

// Beyond what from_chars reads, YAML allows a plus sign, and underscores between digits.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string bare;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool between_digits =
        i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (text[i] != '_' || !between_digits) bare += text[i];
  }
  T value{};
  const auto [end, error] = std::from_chars(bare.data(), bare.data() + bare.size(), value);
  if (error != std::errc() || end != bare.data() + bare.size()) return std::nullopt;
  return value;
}

std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units) {
  size_t split = text.size();
  while (split > 0 && std::isalpha(static_cast<unsigned char>(text[split - 1])) != 0) --split;
  const std::string name = to_lower(text.substr(split));
  while (split > 0 && text[split - 1] == ' ') --split;
  const std::optional<double> amount = parse_real(text.substr(0, split));
  for (const Unit& unit : units) {
    if (amount && *amount >= 0 && to_lower(unit.name) == name) return *amount * unit.scale;
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> parse_real(std::string_view text) {
  const std::optional<double> value = parse_number<double>(text);
  if (!value || !std::isfinite(*value)) return std::nullopt;
  return value;
}

std::optional<int64_t> parse_whole(std::string_view text) {
  if (const std::optional<int64_t> exact = parse_number<int64_t>(text)) return exact;
  const std::optional<double> value = parse_real(text);
  if (!value || std::trunc(*value) != *value || std::abs(*value) >= kPastInt64) return std::nullopt;
  return static_cast<int64_t>(*value);
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  if (const std::optional<int64_t> count = parse_whole(text)) return *count >= 0 ? count : std::nullopt;
  const std::optional<double> bytes = parse_quantity(text, kSizeUnits);
  if (!bytes || *bytes >= kPastInt64) return std::nullopt;
  return std::llround(*bytes);
}

std::optional<double> parse_seconds(std::string_view text) {
  return parse_quantity(text, kTimeUnits);
}

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = to_lower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::string print_real(double value) {
  std::string text = fmt::format("{}", value);
  if (!std::isfinite(value) || text.find('.') != std::string::npos) return text;
  return text.insert(std::min(text.find('e'), text.size()), ".0");
}

std::string print_bytes(int64_t bytes) {
  for (const Unit& unit : kSizeUnits) {
    const auto scale = static_cast<int64_t>(unit.scale);
    if (scale > 1 && bytes > 0 && bytes % scale == 0) return fmt::format("{}{}", bytes / scale, unit.name);
  }
  return std::to_string(bytes);
}

}  // namespace strata::job
