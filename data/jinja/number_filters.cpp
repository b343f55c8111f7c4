// The filters that read or change a number.

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "data/jinja/builtins.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

// Without white space, a plus sign and the underscores that Python allows between digits.
std::string bare_number(const std::string& text, Budget& budget) {
  budget.spend(std::ssize(text));
  std::string bare(strip(text));
  if (bare.starts_with('+')) bare.erase(0, 1);
  if (!bare.starts_with('_') && !bare.ends_with('_') && bare.find("__") == std::string::npos)
    std::erase(bare, '_');
  return bare;
}

std::optional<double> real_of(const Value& input, Budget& budget) {
  return input.string() != nullptr ? parse_real(bare_number(*input.string(), budget)) : input.number();
}

std::optional<int64_t> integer_of(const Value& input, int64_t base, Budget& budget) {
  if (input.string() == nullptr) return input.integer();
  if (base < 2 || base > 36) throw InputError("the base for 'int' must be from 2 to 36.");
  std::string text = to_lower_case(bare_number(*input.string(), budget));
  const size_t sign = text.starts_with('-') ? 1 : 0;
  const char* prefix = base == 16 ? "0x" : base == 8 ? "0o" : base == 2 ? "0b" : nullptr;
  if (prefix != nullptr && text.compare(sign, 2, prefix) == 0) text.erase(sign, 2);
  return parse_integer(text, static_cast<int>(base));
}

int64_t whole_part(double value) {
  if (!(std::abs(value) <= 0x1p53)) throw InputError("a number is too large to be made whole.");
  return static_cast<int64_t>(value);
}

Value to_integer(const Value& input, const Call& call) {
  const List arguments = call.bind({"default", "base"});
  if (const auto whole = integer_of(input, arguments[1].integer_or(10), call.budget)) return *whole;
  if (const auto real = real_of(input, call.budget); real && !std::isnan(*real)) return whole_part(*real);
  return arguments[0].is_undefined() ? int64_t{0} : arguments[0];
}

Value round_number(const Value& input, const Call& call) {
  const List arguments = call.bind({"precision", "method"});
  if (!input.number()) throw InputError("{} is rounded.", input.describe());
  const int64_t digits = std::clamp<int64_t>(arguments[0].integer_or(0), -300, 300);
  const std::string how = arguments[1].is_given() ? arguments[1].as_string() : "common";
  const double value = *input.number(), scale = std::pow(10.0, static_cast<double>(digits));
  if (how == "ceil" || how == "floor")  // adding 0 turns -0 into 0, as Python's whole numbers do
    return (how == "ceil" ? std::ceil(value * scale) : std::floor(value * scale)) / scale + 0.0;
  if (how != "common") throw InputError("the method for 'round' must be common, ceil or floor.");
  if (digits < 0) {
    const double unit = std::pow(10.0, static_cast<double>(-digits)),
                 rounded = std::nearbyint(value / unit) * unit;
    return input.integer() ? Value(whole_part(rounded)) : Value(rounded);
  }
  // Printing rounds the exact binary value, half to even, as Python does.
  return input.integer() ? Value(*input.integer())
                         : Value(real_of(fmt::format("{:.{}f}", value, digits), call.budget).value_or(value));
}

Value describe_file_size(const Value& input, const Call& call) {
  const bool is_binary = call.bind({"binary"})[0].is_true();
  const std::optional<double> bytes = real_of(input, call.budget);
  if (!bytes) throw InputError("{} is used as a number.", input.describe());
  const double base = is_binary ? 1024 : 1000;
  if (*bytes < base) return *bytes == 1 ? "1 Byte" : fmt::format("{} Bytes", whole_part(*bytes));
  const std::string_view prefixes = is_binary ? "KMGTPEZY" : "kMGTPEZY";
  size_t step = 0;
  double unit = base;
  for (; step + 1 < prefixes.size() && *bytes >= unit * base; ++step) unit *= base;
  return fmt::format("{:.1f} {}{}B", *bytes / unit, prefixes[step], is_binary ? "i" : "");
}

}  // namespace

std::optional<Value> filter_number(const Value& input, const Call& call) {
  if (call.name == "int") return to_integer(input, call);
  if (call.name == "round") return round_number(input, call);
  if (call.name == "filesizeformat") return describe_file_size(input, call);
  if (call.name == "abs")
    return is_less(input, int64_t{0}, call.budget) ? operate("-", int64_t{0}, input, call.budget) : input;
  if (call.name != "float") return std::nullopt;
  const Value fallback = call.bind({"default"})[0];
  const std::optional<double> real = real_of(input, call.budget);
  return real || fallback.is_undefined() ? Value(real.value_or(0)) : fallback;
}

}  // namespace strata::data::jinja
