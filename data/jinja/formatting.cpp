// Python's two ways to put values into text.

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

// [[fill]align][sign][#][0][width][grouping][.precision][type]
struct FormatSpec {
  std::string fill = " ";
  char align = 0;
  char sign = 0;
  bool is_alternate = false;
  int64_t width = 0;
  char grouping = 0;
  int64_t precision = -1;
  char type = 0;
};

// Takes the first letter if it is one of `letters`; else gives 0.
char take_one_of(std::string_view& text, std::string_view letters) {
  if (text.empty() || letters.find(text[0]) == std::string_view::npos) return 0;
  return std::exchange(text, text.substr(1))[0];
}

int64_t take_count(std::string_view& text) {
  int64_t count = 0;
  while (const char digit = take_one_of(text, "0123456789")) {
    count = 10 * count + (digit - '0');
    if (count > 1'000'000) throw InputError("a width or a precision is over a million.");
  }
  return count;
}

FormatSpec parse_spec(std::string_view whole, bool is_text) {
  std::string_view text = whole;
  FormatSpec spec;
  const size_t fill_bytes = text.empty() ? 0 : character_at(text, 0).bytes;
  const bool has_fill =
      fill_bytes < text.size() && std::string_view("<>^=").find(text[fill_bytes]) != std::string::npos;
  if (has_fill) spec.fill = std::exchange(text, text.substr(fill_bytes)).substr(0, fill_bytes);
  spec.align = take_one_of(text, "<>^=");
  spec.sign = take_one_of(text, "+- ");
  spec.is_alternate = take_one_of(text, "#") != 0;
  if (take_one_of(text, "0") != 0 && !has_fill) {
    spec.fill = "0";
    if (spec.align == 0 && !is_text) spec.align = '=';
  }
  if (spec.align == 0) spec.align = is_text ? '<' : '>';
  spec.width = take_count(text);
  spec.grouping = take_one_of(text, ",_");
  if (take_one_of(text, ".") != 0) spec.precision = take_count(text);
  spec.type = take_one_of(text, is_text ? "s" : "bcdeEfFgGoxX%");
  if (!text.empty())
    throw InputError("the format {} is not supported for {}.", quote(whole), is_text ? "text" : "a number");
  return spec;
}

// `prefix` is a number's sign and base.
std::string pad(const std::string& prefix, const std::string& body, const FormatSpec& spec, Budget& budget) {
  budget.spend_bytes(static_cast<double>(body.size()));
  const int64_t gap = std::max<int64_t>(spec.width - std::ssize(prefix) - count_characters(body), 0);
  const auto filling = [&](int64_t count) { return operate("*", spec.fill, count, budget).as_string(); };
  if (spec.align == '=') return prefix + filling(gap) + body;
  const int64_t left = spec.align == '<' ? 0 : spec.align == '^' ? gap / 2 : gap;
  return filling(left) + prefix + body + filling(gap - left);
}

std::string format_text(const Value& text, const FormatSpec& spec, Budget& budget) {
  return pad("", (spec.precision < 0 ? text : get_slice(text, {}, spec.precision, {}, budget)).as_string(),
             spec, budget);
}

// `value` is not negative.
std::string real_digits(double value, const FormatSpec& spec, Budget& budget) {
  const int64_t precision = spec.precision < 0 ? 6 : spec.precision;
  if (precision > 400) throw InputError("a number is written with more than 400 digits.");
  const auto print = [&](double number, int64_t digits, char type) {
    return fmt::format(fmt::runtime(fmt::format("{{:{}.{}{}}}", spec.is_alternate ? "#" : "", digits, type)),
                       number);
  };
  if (spec.type == '%') return print(100 * value, precision, 'f') + "%";
  if (spec.type != 0) return print(value, precision, spec.type);
  if (spec.precision < 0) return to_text(value, budget);
  // As with g, but a point always shows, and so the exponent comes a digit sooner.
  const int64_t digits = std::max<int64_t>(precision, 1);
  std::string text = print(value, digits, 'g');
  if (text.find_first_of(".en") != std::string::npos) return text;
  if (std::ssize(text) < digits) return text + ".0";
  text = print(value, digits - 1, 'e');
  const size_t exponent = text.find('e');
  return text.substr(0, std::max<size_t>(text.find_last_not_of("0.", exponent - 1) + 1, 1)) +
         text.substr(exponent);
}

// Zeros that fill the width are grouped too.
void group_digits(std::string& body, size_t size, int64_t least_bytes, char separator) {
  size_t end = std::min(body.size(), size == 3 ? body.find_first_not_of("0123456789") : body.size());
  std::string reversed(body.rbegin(), body.rend() - static_cast<ptrdiff_t>(end));
  for (size_t count = 0; end > 0 || std::ssize(reversed) < least_bytes; ++count) {
    if (count > 0 && count % size == 0) reversed += separator;
    reversed += end > 0 ? body[--end] : '0';
  }
  body.assign(reversed.rbegin(), reversed.rend());
}

std::string format_number(const Value& value, const FormatSpec& spec, Budget& budget) {
  if (!value.number()) throw InputError("{} is formatted as a number.", value.describe());
  const bool is_whole_type =
      spec.type != 0 && std::string_view("bcdoxX").find(spec.type) != std::string::npos;
  const bool has_base = is_whole_type && spec.type != 'd';
  std::string prefix = std::signbit(*value.number()) ? "-"
                       : spec.sign == '+'            ? "+"
                       : spec.sign == ' '            ? " "
                                                     : "";
  std::string body;
  if (spec.type == 'c') {
    const int64_t code = value.as_integer();
    if (code < 0 || code > 0x10ffff || code >> 11 == 0x1b)
      throw InputError("{} is no character's number.", code);
    append_utf8(static_cast<char32_t>(code), body);
  } else if (is_whole_type || (spec.type == 0 && value.integer())) {
    const auto bits = static_cast<uint64_t>(value.as_integer());
    body = fmt::format(fmt::runtime(fmt::format("{{:{}}}", has_base ? spec.type : 'd')),
                       value.as_integer() < 0 ? -bits : bits);
    body.insert(0, std::max<int64_t>(spec.precision - std::ssize(body), 0), '0');
    if (spec.is_alternate && has_base) prefix += {'0', spec.type};
  } else {
    body = real_digits(std::abs(*value.number()), spec, budget);
  }
  const bool fills_with_zeros = spec.align == '=' && spec.fill == "0";
  if (spec.grouping != 0)
    group_digits(body, has_base ? 4 : 3, fills_with_zeros ? spec.width - std::ssize(prefix) : 0,
                 spec.grouping);
  return pad(prefix, body, spec, budget);
}

// Fields such as {}, {0.name} or {key[1]!r:>{width}}.
class BraceFormatter {
 public:
  explicit BraceFormatter(const Call& call) : call_(call), budget_(call.budget) {}

  std::string run(std::string_view text, bool is_spec = false) {
    std::string result;
    for (size_t at = 0; (at = text.find_first_of("{}")) != std::string::npos;) {
      result += text.substr(0, at);
      size_t end = at + 1;
      if (end < text.size() && text[end] == text[at]) {
        result += text[end++];
      } else {
        int depth = text[at] == '{' ? 1 : -1;
        for (; depth > 0 && end < text.size(); ++end)
          depth += text[end] == '{' ? 1 : text[end] == '}' ? -1 : 0;
        if (depth != 0) throw InputError("a brace in the text for 'format' has no partner.");
        result += write_field(text.substr(at + 1, end - at - 2), is_spec);
      }
      text.remove_prefix(end);
    }
    return result.append(text);
  }

 private:
  static std::string_view take_until(std::string_view& text, std::string_view ends) {
    const size_t end = std::min(text.find_first_of(ends), text.size());
    return std::exchange(text, text.substr(end)).substr(0, end);
  }

  Value argument(std::string_view name) {
    const Value key = name.empty() ? Value(next_++) : as_index_or_key(name);
    const Value* found = nullptr;
    if (call_.name == "format_map") {
      if (call_.values.size() == 1 && call_.values[0].dict() != nullptr)
        found = find_member(call_.values[0].dict()->members, key, budget_);
    } else if (key.integer()) {
      if (static_cast<size_t>(*key.integer()) < call_.positional()) found = &call_.values[*key.integer()];
    } else {
      found = call_.named(name);
    }
    if (found == nullptr)
      throw InputError("{} lacks the argument {}.", quote(call_.name), to_repr(key, budget_));
    return *found;
  }

  std::string write_field(std::string_view field, bool is_spec) {
    budget_.spend(16 + std::ssize(field));
    Value value = argument(take_until(field, ".[!:"));
    while (const char step = take_one_of(field, ".[")) {
      value = step == '.' ? get_attribute(value, take_until(field, ".[!:"), budget_)
                          : get_item(value, as_index_or_key(take_until(field, "]")), budget_);
      take_one_of(field, "]");
    }
    if (field.starts_with("!s") || field.starts_with("!r")) {
      value = field[1] == 's' ? to_text(value, budget_) : to_repr(value, budget_);
      field.remove_prefix(2);
    }
    if (field.empty() || field == ":") return to_text(value, budget_);
    if (is_spec || field[0] != ':') throw InputError("the format {} is not supported.", quote(field));
    const FormatSpec spec = parse_spec(run(field.substr(1), true), value.string() != nullptr);
    return value.string() != nullptr ? format_text(value, spec, budget_)
                                     : format_number(value, spec, budget_);
  }

  const Call& call_;
  Budget& budget_;
  int64_t next_ = 0;  // the argument for a field without a name
};

// What follows a % and its key: [flags][width][.precision]type
FormatSpec take_percent_spec(std::string_view& text) {
  FormatSpec spec{.align = '>'};
  while (const char flag = take_one_of(text, "-+ #0")) {
    if (flag == '-' || (flag == '0' && spec.align != '<')) spec.align = flag == '-' ? '<' : '=';
    if (flag == '+' || (flag == ' ' && spec.sign == 0)) spec.sign = flag;
    if (flag == '#') spec.is_alternate = true;
  }
  spec.width = take_count(text);
  if (take_one_of(text, ".") != 0) spec.precision = take_count(text);
  spec.type = take_one_of(text, "cdeEfFgGiorsuxX");
  if (spec.type == 0) throw InputError("the format at {} is not supported after %.", quote(text));
  if (spec.type == 'i' || spec.type == 'u') spec.type = 'd';
  if (spec.align == '=' && spec.type != 's' && spec.type != 'r') spec.fill = "0";
  return spec;
}

std::string write_percent_field(const Value& value, const FormatSpec& spec, Budget& budget) {
  budget.spend(16);
  if (spec.type == 'r') return format_text(to_repr(value, budget), spec, budget);
  if (spec.type == 's' || (spec.type == 'c' && value.string() != nullptr))
    return format_text(to_text(value, budget), spec, budget);
  const bool is_cut = spec.type == 'd' && value.real() != nullptr;
  return format_number(is_cut ? apply_filter(value, {"int", {}, {}, budget}) : value, spec, budget);
}

}  // namespace

std::string format_with_braces(std::string_view text, const Call& call) {
  return BraceFormatter(call).run(text);
}

std::string format_with_percent(std::string_view text, const Value& arguments, Budget& budget) {
  budget.spend(std::ssize(text) / 2);
  const bool is_tuple = arguments.items() != nullptr && arguments.items()->kind == Value::Sequence::tuple;
  const std::span<const Value> values =
      is_tuple ? std::span(arguments.items()->list) : std::span(&arguments, 1);
  size_t used = 0;
  std::string result;
  for (size_t at = 0; (at = text.find('%')) != std::string::npos;) {
    result += text.substr(0, at);
    text.remove_prefix(at + 1);
    if (take_one_of(text, "%") != 0) {
      result += '%';
      continue;
    }
    const Value* value = nullptr;
    if (const size_t end = text.starts_with('(') ? text.find(')') : std::string::npos;
        end != std::string::npos) {
      if (arguments.dict() != nullptr)
        value = find_member(arguments.dict()->members, text.substr(1, end - 1), budget);
      text.remove_prefix(end + 1);
    } else if (used < values.size()) {
      value = &values[used++];
    }
    if (value == nullptr) throw InputError("a value is missing for a % in the text.");
    result += write_percent_field(*value, take_percent_spec(text), budget);
  }
  if (used < values.size() && arguments.dict() == nullptr)
    throw InputError("the text has no % for one of the values.");
  return result.append(text);
}

}  // namespace strata::data::jinja
