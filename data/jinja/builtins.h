#pragma once

// Operators, methods, filters, tests and functions. Each refuses by name what it does not have.

#include <chrono>
#include <deque>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "data/jinja/value.h"

namespace strata::data::jinja {

struct Call {
  std::string_view name;
  List values;                            // the positional arguments, then the named ones
  std::span<const std::string> keywords;  // of the named ones
  Budget& budget;

  size_t positional() const { return values.size() - keywords.size(); }

  // Null if there is no argument of that name.
  const Value* named(std::string_view keyword) const;

  // The argument for each parameter; undefined where none is given. Refuses any other argument.
  List bind(std::span<const std::string_view> parameters) const;
  List bind(std::initializer_list<std::string_view> parameters) const { return bind(std::span(parameters)); }
};

// As `bind`, and then a value for each of the `implicit` parameters that the macro uses: caller, varargs and
// kwargs.
List bind_macro_arguments(const Call& call, std::span<const std::string_view> parameters,
                          std::span<const std::string> implicit);

Value operate(std::string_view name, const Value& left, const Value& right, Budget& budget);

// object.key and object[key]; undefined if there is none.
Value get_attribute(const Value& object, const Value& key, Budget& budget);
Value get_item(const Value& object, const Value& key, Budget& budget);
// Digits become a number, as in the path "people.0.name".
Value as_index_or_key(std::string_view part);

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget);

Value call_method(const Value& object, const Call& call);
Value apply_filter(const Value& input, const Call& call);
bool apply_test(const Value& input, const Call& call);

inline Value method(const Value& object, std::string_view name, List arguments, Budget& budget) {
  return call_method(object, {name, std::move(arguments), {}, budget});
}

bool has_method(const Value& object, std::string_view name);
bool is_filter(std::string_view name);

// The parts of call_method and apply_filter that are about text. Each gives nothing for another name.
std::optional<Value> call_on_text(const Value& text, const Call& call);
std::optional<Value> filter_text(const Value& input, const Call& call);
std::optional<Value> filter_number(const Value& input, const Call& call);

// As textwrap.wrap, for one line of text.
List wrap_line(std::string_view line, int64_t width, bool breaks_words, bool breaks_at_hyphens,
               Budget& budget);

// text.format(...) or text.format_map(mapping), as the call's name says.
std::string format_with_braces(std::string_view text, const Call& call);

// text % arguments
std::string format_with_percent(std::string_view text, const Value& arguments, Budget& budget);

// The functions that every template has. For one rendering, whose namespaces it owns.
class Functions {
 public:
  static constexpr std::string_view kNames[] = {"cycler",          "dict",  "joiner",      "namespace",
                                                "raise_exception", "range", "strftime_now"};

  explicit Functions(std::chrono::year_month_day today) : today_(today) {}

  // `function` is no macro.
  Value call(const Function& function, const Call& call);

 private:
  Value make_cycler(const Call& call);

  std::chrono::year_month_day today_;
  std::deque<Members> namespaces_;
};

}  // namespace strata::data::jinja
