// The filters that give text.

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

Value to_json(const Value& input, const Call& call) {
  const List arguments = call.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{arguments[0].is_true(), arguments[3].is_true()};
  if (const Value& indent = arguments[1]; indent.is_given()) {
    style.indent = (indent.string() != nullptr ? indent : operate("*", " ", indent, call.budget)).as_string();
    style.comma.pop_back();  // no space ends a line
  }
  if (arguments[2].is_given()) {
    style.comma = to_text(get_item(arguments[2], int64_t{0}, call.budget), call.budget);
    style.colon = to_text(get_item(arguments[2], int64_t{1}, call.budget), call.budget);
  }
  return to_json_text(input, style, call.budget);
}

Value indent(const Value& input, const Call& call) {
  const List arguments = call.bind({"width", "first", "blank"});
  const Value width = arguments[0].is_given() ? arguments[0] : int64_t{4};
  const Value margin = width.string() != nullptr ? width : operate("*", " ", width, call.budget);
  const Value lines = method(input.as_string() + "\n", "splitlines", {}, call.budget);
  std::string text;
  for (const Value& line : lines.items()->list) {
    const bool is_first = &line == lines.items()->list.data();
    if (!is_first) text += '\n';
    if (is_first ? arguments[1].is_true() : line.is_true() || arguments[2].is_true())
      text += to_text(margin, call.budget);
    text += *line.string();
  }
  return text;
}

Value truncate(const Value& text, const Call& call) {
  const List arguments = call.bind({"length", "killwords", "end", "leeway"});
  const std::string end = arguments[2].is_given() ? to_text(arguments[2], call.budget) : "...";
  const int64_t length = arguments[0].integer_or(255);
  if (length < count_characters(end))
    throw InputError("the length for 'truncate' is less than that of its end.");
  if (count_characters(text.as_string()) - length <= arguments[3].integer_or(5)) return text;
  const std::string kept = get_slice(text, {}, length - count_characters(end), {}, call.budget).as_string();
  return kept.substr(0, arguments[1].is_true() ? kept.size() : kept.rfind(' ')) + end;
}

Value wrap(const Value& text, const Call& call) {
  const List arguments = call.bind({"width", "break_long_words", "wrapstring", "break_on_hyphens"});
  const auto is_on = [](const Value& flag) { return flag.is_undefined() || flag.is_true(); };
  const Value gap = arguments[2].is_given() ? arguments[2] : "\n";
  List lines = method(text, "splitlines", {}, call.budget).items()->list;
  for (Value& line : lines) {
    const Value parts = wrap_line(line.as_string(), arguments[0].integer_or(79), is_on(arguments[1]),
                                  is_on(arguments[3]), call.budget);
    line = method(gap, "join", {parts}, call.budget);
  }
  return method(gap, "join", {Value(std::move(lines))}, call.budget);
}

int64_t count_words(std::string_view text) {
  int64_t words = 0;
  bool is_in_word = false;
  for (const char32_t code : to_characters(text)) {
    if (!std::exchange(is_in_word, is_word_letter(code)) && is_in_word) ++words;
  }
  return words;
}

std::string remove_between(std::string_view text, std::string_view open, std::string_view close) {
  std::string result;
  for (size_t begin = 0, end = 0; (begin = text.find(open)) != std::string::npos &&
                                  (end = text.find(close, begin)) != std::string::npos;) {
    result += text.substr(0, begin);
    text.remove_prefix(end + close.size());
  }
  return result.append(text);
}

// Of HTML's two thousand entities, it knows those that `escape` writes, and refuses any other.
Value strip_tags(std::string_view html, Budget& budget) {
  const Value words =
      method(remove_between(remove_between(html, "<!--", "-->"), "<", ">"), "split", {}, budget);
  const Value parts = method(method(" ", "join", {words}, budget), "split", {"&"}, budget);
  constexpr std::pair<std::string_view, const char*> kEntities[] = {
      {"amp;", "&"},  {"lt;", "<"},  {"gt;", ">"},       {"quot;", "\""},
      {"#34;", "\""}, {"#39;", "'"}, {"nbsp;", "\u00a0"}};
  std::string text = parts.items()->list[0].as_string();
  for (const Value& item : std::span(parts.items()->list).subspan(1)) {
    const std::string& part = item.as_string();
    const auto* entity =
        std::ranges::find_if(kEntities, [&](const auto& known) { return part.starts_with(known.first); });
    if (entity == std::end(kEntities) && part.find(';') < part.find(' '))
      throw InputError("the entity {} is not supported by 'striptags'.",
                       quote("&" + part.substr(0, part.find(';') + 1)));
    text += entity == std::end(kEntities) ? "&" + part : entity->second + part.substr(entity->first.size());
  }
  return text;
}

std::string quote_for_url(const Value& value, bool is_query, Budget& budget) {
  const std::string text = to_text(value, budget);
  budget.spend(std::ssize(text));
  std::string result;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_safe = (byte < 0x80 && std::isalnum(byte) != 0) ||
                         std::string_view(is_query ? "_.-~" : "_.-~/").find(letter) != std::string::npos;
    result += is_safe                     ? std::string(1, letter)
              : is_query && letter == ' ' ? "+"
                                          : fmt::format("%{:02X}", byte);
  }
  return result;
}

Value encode_for_url(const Value& input, Budget& budget) {
  if (input.dict() == nullptr && input.items() == nullptr) return quote_for_url(input, false, budget);
  const Value pairs = input.dict() != nullptr ? method(input, "items", {}, budget) : input;
  std::string query;
  for (const Value& pair : pairs.items()->list) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&",
                         quote_for_url(get_item(pair, int64_t{0}, budget), true, budget),
                         quote_for_url(get_item(pair, int64_t{1}, budget), true, budget));
  }
  return query;
}

Value xml_attributes(const Value& input, const Call& call) {
  if (input.dict() == nullptr) throw InputError("{} is used as a mapping.", input.describe());
  std::string text;
  for (const auto& [key, value] : input.dict()->members) {
    if (value.is_given())
      text += fmt::format(" {}=\"{}\"", escape_html(to_text(key, call.budget)),
                          escape_html(to_text(value, call.budget)));
  }
  const Value has_space = call.bind({"autospace"})[0];
  return has_space.is_undefined() || has_space.is_true() || text.empty() ? text : text.substr(1);
}

Value format_arguments(const std::string& text, const Call& call) {
  if (call.keywords.empty())
    return format_with_percent(text, {call.values, Value::Sequence::tuple}, call.budget);
  if (call.positional() > 0) throw InputError("'format' takes either named arguments or others.");
  Members named;
  for (size_t i = 0; i < call.values.size(); ++i) named.emplace_back(call.keywords[i], call.values[i]);
  return format_with_percent(text, std::move(named), call.budget);
}

}  // namespace

std::optional<Value> filter_text(const Value& input, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  const auto text = [&] { return input.string() != nullptr ? input : to_text(input, budget); };
  const auto scanned = [&] {
    budget.spend(input.bytes());
    return to_text(input, budget);
  };
  if (name == "tojson") return to_json(input, call);
  if (name == "string" || name == "safe") return to_text(input, budget);
  if (is_among("trim upper lower capitalize", name))
    return call_method(text(), {name == "trim" ? "strip" : name, call.values, call.keywords, budget});
  if (name == "replace") {
    const List arguments = call.bind({"old", "new", "count"});
    return method(text(), name, {to_text(arguments[0], budget), to_text(arguments[1], budget), arguments[2]},
                  budget);
  }
  if (name == "indent") return indent(input, call);
  if (name == "center") return method(text(), name, {call.bind({"width"})[0].integer_or(80)}, budget);
  if (is_among("e escape forceescape", name)) return escape_html(scanned());
  if (name == "format") return format_arguments(scanned(), call);
  if (name == "truncate") return truncate(scanned(), call);
  if (name == "wordwrap") return wrap(input, call);
  if (name == "wordcount") return count_words(scanned());
  if (name == "striptags") return strip_tags(scanned(), budget);
  if (name == "urlencode") return encode_for_url(input, budget);
  if (name == "xmlattr") return xml_attributes(input, call);
  if (name != "title") return std::nullopt;
  return capitalize(to_text(input, budget), [](char32_t before) {
    return is_space(before) || std::u32string_view(U"-({[<").find(before) != std::u32string_view::npos;
  });
}

}  // namespace strata::data::jinja
