// The methods of Python's str.

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/strings.h"
#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

constexpr int64_t kStepsPerText = 12;

const std::string* optional_text(const Value& value) {
  return value.is_given() ? &value.as_string() : nullptr;
}

int64_t most_times(const Value& value) {
  return value.integer_or(-1) < 0 ? INT64_MAX : value.as_integer();
}

// On white space if there is no separator.
List split(std::string_view text, const std::string* separator, int64_t most, Budget& budget) {
  if (separator != nullptr && separator->empty()) throw InputError("text is split on an empty separator.");
  List parts;
  for (;; --most) {
    if (separator == nullptr) text = strip_left(text);
    if (separator == nullptr && text.empty()) return parts;
    size_t end = separator != nullptr ? find_text(text, *separator) : 0;
    while (separator == nullptr && end < text.size() && !is_space(character_at(text, end).code))
      end += character_at(text, end).bytes;
    budget.spend(kStepsPerText);
    parts.emplace_back(most == 0 ? text : text.substr(0, end));
    if (most == 0 || end == std::string::npos) return parts;
    text.remove_prefix(end + (separator != nullptr ? separator->size() : 0));
  }
}

std::string join(std::string_view separator, const List& parts, Budget& budget) {
  std::string text;
  for (const Value& part : parts) {
    budget.spend_bytes(static_cast<double>(separator.size() + part.as_string().size()));
    text.append(&part == parts.data() ? "" : separator).append(part.as_string());
  }
  return text;
}

Value split_from_right(const std::string& text, const Call& call) {
  const List arguments = call.bind({"sep", "maxsplit"});
  const auto reversed = [&](const Value& value) {
    return get_slice(value, {}, {}, int64_t{-1}, call.budget);
  };
  const Value separator = optional_text(arguments[0]) != nullptr ? reversed(arguments[0]) : Value();
  List parts = split(reversed(text).as_string(), separator.string(), most_times(arguments[1]), call.budget);
  std::ranges::transform(parts, parts.begin(), reversed);
  return reversed(std::move(parts));
}

List split_lines(std::string_view text, bool keeps_ends, Budget& budget) {
  constexpr std::u32string_view kEnds = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  List lines;
  while (!text.empty()) {
    size_t end = 0;
    while (end < text.size() && kEnds.find(character_at(text, end).code) == std::u32string_view::npos)
      end += character_at(text, end).bytes;
    const size_t next =
        end == text.size() ? end
                           : end + (text.substr(end).starts_with("\r\n") ? 2 : character_at(text, end).bytes);
    budget.spend(kStepsPerText);
    lines.emplace_back(text.substr(0, keeps_ends ? next : end));
    text.remove_prefix(next);
  }
  return lines;
}

Value partition(const std::string& text, const Call& call) {
  const Value separator = call.bind({"sep"})[0].as_string();
  const bool is_left = call.name == "partition";
  List parts = method(text, is_left ? "split" : "rsplit", {separator, int64_t{1}}, call.budget).items()->list;
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, separator);
  } else {
    parts.insert(is_left ? parts.end() : parts.begin(), 2, "");
  }
  return {std::move(parts), Value::Sequence::tuple};
}

// An empty text is found before each character, and at the end.
Value replace(const Value& text, const Call& call) {
  const List arguments = call.bind({"old", "new", "count"});
  const int64_t most = most_times(arguments[2]);
  if (!arguments[0].as_string().empty())
    return join(arguments[1].as_string(), split(*text.string(), arguments[0].string(), most, call.budget),
                call.budget);
  List parts = text.iterate(call.budget)->list;
  parts.insert(parts.begin(), "");
  parts.emplace_back("");
  const auto rest = parts.begin() + std::min(most, std::ssize(parts) - 1);
  *rest = join("", List(rest, parts.end()), call.budget);
  parts.erase(rest + 1, parts.end());
  return join(arguments[1].as_string(), parts, call.budget);
}

bool has_affix(std::string_view text, const Value& wanted, const Call& call) {
  call.budget.spend_bytes(static_cast<double>(wanted.bytes()));
  return std::ranges::any_of(wanted.items() != nullptr ? wanted.items()->list : List{wanted},
                             [&](const Value& one) {
                               return call.name == "startswith" ? text.starts_with(one.as_string())
                                                                : text.ends_with(one.as_string());
                             });
}

// Each of these may look only between `start` and `end`.
Value search(const Value& whole, const Call& call) {
  const std::string_view name = call.name;
  const List arguments = call.bind({"sub", "start", "end"});
  const Value part =
      call.values.size() > 1 ? get_slice(whole, arguments[1], arguments[2], {}, call.budget) : whole;
  const std::string_view text = *part.string();
  if (name.ends_with("with")) return has_affix(text, arguments[0], call);
  const std::string& wanted = arguments[0].as_string();
  call.budget.spend(std::ssize(*whole.string()) / 2);
  if (name == "count")
    return wanted.empty() ? count_characters(text) + 1
                          : std::ssize(split(text, &wanted, INT64_MAX, call.budget)) - 1;
  size_t found = find_text(text, wanted);
  if (name[0] == 'r' && found != std::string::npos) {
    found = text.size() - wanted.size() -
            find_text(std::string(text.rbegin(), text.rend()), std::string(wanted.rbegin(), wanted.rend()));
  }
  const int64_t length = count_characters(*whole.string());
  const int64_t start = arguments[1].integer_or(0);
  if (found != std::string::npos && start <= length)
    return (start < 0 ? std::max<int64_t>(start + length, 0) : start) +
           count_characters(text.substr(0, found));
  if (name.ends_with("index"))
    throw InputError("{} does not find {} in the text.", quote(name), quote(wanted));
  return int64_t{-1};
}

Value justify(const std::string& text, const Call& call) {
  const List arguments = call.bind({"width", "fillchar"});
  const Value fill = call.name == "zfill" ? "0" : arguments[1].is_given() ? arguments[1] : " ";
  if (count_characters(fill.as_string()) != 1)
    throw InputError("{} fills with one character.", quote(call.name));
  const int64_t length = count_characters(text), width = std::max(arguments[0].as_integer(), length),
                gap = width - length;
  const int64_t left = call.name == "ljust" ? 0 : call.name == "center" ? gap / 2 + (gap & width & 1) : gap;
  const size_t sign = call.name == "zfill" && (text.starts_with('-') || text.starts_with('+')) ? 1 : 0;
  return text.substr(0, sign) + operate("*", fill, left, call.budget).as_string() + text.substr(sign) +
         operate("*", fill, gap - left, call.budget).as_string();
}

Value expand_tabs(const std::string& text, const Call& call) {
  const int64_t size = call.bind({"tabsize"})[0].integer_or(8);
  std::string result;
  int64_t column = 0;
  for (const char letter : text) {
    if (letter == '\t') {
      if (size > 0) result += operate("*", " ", size - column % size, call.budget).as_string();
    } else {
      result += letter;
    }
    column = letter == '\t' || letter == '\n' || letter == '\r'
                 ? 0
                 : column + (is_continuation_byte(letter) ? 0 : 1);
  }
  return result;
}

// The table has text or none for a character's number.
Value translate(const std::string& text, const Call& call) {
  const Value table = call.bind({"table"})[0];
  std::string result;
  for (const char32_t code : to_characters(text)) {
    const Value found = get_item(table, int64_t{code}, call.budget);
    call.budget.spend_bytes(static_cast<double>(found.bytes()));
    if (found.is_undefined()) append_utf8(code, result);
    if (found.is_given()) result += found.as_string();
  }
  return result;
}

Value strip_text(const std::string& text, const Call& call) {
  const Value letters = call.bind({"chars"})[0];
  const std::string* set = optional_text(letters);
  if (set != nullptr) call.budget.spend(std::ssize(*set) / 32 * std::ssize(text));
  return call.name == "strip"    ? strip(text, set)
         : call.name == "lstrip" ? strip_left(text, set)
                                 : strip_right(text, set);
}

Value remove_affix(std::string_view text, const Call& call) {
  const std::string affix = call.bind({"affix"})[0].as_string();
  call.budget.spend_bytes(static_cast<double>(affix.size()));
  if (call.name == "removeprefix" && text.starts_with(affix)) text.remove_prefix(affix.size());
  if (call.name == "removesuffix" && text.ends_with(affix)) text.remove_suffix(affix.size());
  return text;
}

}  // namespace

std::optional<Value> call_on_text(const Value& object, const Call& call) {
  const std::string& text = *object.string();
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  if (is_among("startswith endswith find rfind index rindex count", name)) return search(object, call);
  budget.spend(std::ssize(text) / 2);
  if (name == "strip" || name == "lstrip" || name == "rstrip") return strip_text(text, call);
  if (name == "split") {
    const List arguments = call.bind({"sep", "maxsplit"});
    return split(text, optional_text(arguments[0]), most_times(arguments[1]), budget);
  }
  if (name == "rsplit") return split_from_right(text, call);
  if (name == "splitlines") return split_lines(text, call.bind({"keepends"})[0].is_true(), budget);
  if (name == "partition" || name == "rpartition") return partition(text, call);
  if (name == "removeprefix" || name == "removesuffix") return remove_affix(text, call);
  if (name == "replace") return replace(object, call);
  if (name == "join") return join(text, call.bind({"iterable"})[0].iterate(budget)->list, budget);
  if (name == "format" || name == "format_map") return format_with_braces(text, call);
  if (is_among("center ljust rjust zfill", name)) return justify(text, call);
  if (name == "expandtabs") return expand_tabs(text, call);
  if (name == "translate") return translate(text, call);
  if (!call.values.empty()) return std::nullopt;
  if (std::optional<std::string> converted = convert_case(text, name)) return std::move(*converted);
  return classify(text, name);
}

}  // namespace strata::data::jinja
