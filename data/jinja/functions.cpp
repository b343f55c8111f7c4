// The functions that every template has.

#include <ctime>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

Value format_date(const std::string& format, std::chrono::year_month_day day) {
  const std::time_t midnight =
      std::chrono::sys_seconds(std::chrono::sys_days(day)).time_since_epoch().count();
  std::tm parts{};
  ::gmtime_r(&midnight, &parts);
  std::string text(1024, '\0');
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &parts));
  if ((text.empty() && !format.empty()) || valid_utf8_bytes(text) < text.size())
    throw InputError("the date's format {} is not supported.", quote(format));
  return text;
}

Value make_range(const Call& call) {
  const List bounds = call.bind({"start", "stop", "step"});
  const bool has_start = call.values.size() > 1;
  const int64_t stop = bounds[has_start ? 1 : 0].as_integer();
  const int64_t step = call.values.size() > 2 ? bounds[2].as_integer() : 1;
  if (step == 0) throw InputError("a range has a step of 0.");
  List numbers;
  for (int64_t i = has_start ? bounds[0].as_integer() : 0; step > 0 ? i < stop : i > stop;) {
    call.budget.spend(8);
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return numbers;
}

// From a mapping or a list of pairs, and then the named arguments.
Members make_members(const Call& call) {
  if (call.positional() > 1) throw InputError("{} takes one mapping, and named arguments.", quote(call.name));
  Members members;
  if (call.positional() == 1 && call.values[0].dict() != nullptr) {
    members = call.values[0].dict()->members;
  } else if (call.positional() == 1) {
    const auto pairs = call.values[0].iterate(call.budget);
    for (const Value& item : pairs->list) {
      const auto pair = item.iterate(call.budget);
      if (pair->list.size() != 2)
        throw InputError("{} takes pairs, not {} items.", quote(call.name), pair->list.size());
      set_member(members, pair->list[0], pair->list[1], call.budget);
    }
  }
  call.budget.spend(8 * std::ssize(members) + 8);
  for (size_t i = 0; i < call.keywords.size(); ++i)
    set_member(members, call.keywords[i], call.values[call.positional() + i], call.budget);
  return members;
}

// Gives the item that was current.
Value move_cycler(Members& state, bool is_reset, Budget& budget) {
  const Value self = &state, items = get_item(self, "items", budget),
              current = get_item(self, "current", budget);
  const Value next = operate("+", get_item(self, "pos", budget), int64_t{1}, budget);
  const Value position =
      is_reset ? int64_t{0} : operate("%", next, std::ssize(items.iterate(budget)->list), budget);
  set_member(state, "pos", position, budget);
  set_member(state, "current", get_item(items, position, budget), budget);
  return is_reset ? None{} : current;
}

}  // namespace

Value Functions::make_cycler(const Call& call) {
  if (call.values.empty()) throw InputError("'cycler' lacks an argument.");
  const int64_t self = std::ssize(namespaces_);
  return &namespaces_.emplace_back(Members{{"items", Value(call.values, Value::Sequence::tuple)},
                                           {"pos", int64_t{0}},
                                           {"current", call.values[0]},
                                           {"next", Function{"next", nullptr, self}},
                                           {"reset", Function{"reset", nullptr, self}}});
}

Value Functions::call(const Function& function, const Call& call) {
  const std::string_view name = function.name;
  Budget& budget = call.budget;
  if (name == "range") return make_range(call);
  if (name == "dict") return make_members(call);
  if (name == "namespace") return &namespaces_.emplace_back(make_members(call));
  if (name == "raise_exception")
    throw InputError("the template objects: {}", to_text(call.bind({"message"})[0], budget).substr(0, 500));
  budget.spend(128);
  if (name == "strftime_now") return format_date(to_text(call.bind({"format"})[0], budget), today_);
  if (name == "cycler") return make_cycler(call);
  if (name == "next" || name == "reset")
    return move_cycler(namespaces_[function.closure], name == "reset", budget);
  if (name == "joiner") {  // its state is one pair: the separator, and what the next call gives
    namespaces_.push_back({{call.values.empty() ? ", " : call.bind({"sep"})[0], ""}});
    return Function{"separator", nullptr, std::ssize(namespaces_) - 1};
  }
  if (name != "separator") throw InputError("keeping a method for later is not supported.");
  auto& [separator, next] = namespaces_[function.closure].front();
  return std::exchange(next, separator);
}

}  // namespace strata::data::jinja
