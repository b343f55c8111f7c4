// The methods of lists and mappings, and the way to those of text.

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

constexpr std::string_view kTextMethods =
    "capitalize casefold center count endswith expandtabs find format format_map index isalnum isalpha "
    "isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust "
    "lower lstrip partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip "
    "split splitlines startswith strip swapcase title translate upper zfill";

// Those that change a list or a mapping are refused by `transformers` too.
std::optional<Value> call_on_list(const Value& object, const Call& call) {
  if (call.name == "copy") return object;
  if (call.name != "index" && call.name != "count") return std::nullopt;
  const List arguments = call.bind({"value", "start", "stop"});
  const auto matches = [&](const Value& item) { return are_equal(item, arguments[0], call.budget); };
  if (call.name == "count") return int64_t{std::ranges::count_if(object.items()->list, matches)};
  const Value part = get_slice(object, arguments[1], arguments[2], {}, call.budget);
  const auto found = std::ranges::find_if(part.items()->list, matches);
  if (found == part.items()->list.end())
    throw InputError("'index' does not find {} in the list.", arguments[0].describe());
  const int64_t start = arguments[1].integer_or(0);
  return (start < 0 ? std::max<int64_t>(start + std::ssize(object.items()->list), 0) : start) +
         (found - part.items()->list.begin());
}

std::optional<Value> call_on_dict(const Members& members, const Call& call) {
  if (call.name == "copy") {
    call.budget.spend(8 * std::ssize(members));
    return members;
  }
  if (call.name == "get") {
    const List arguments = call.bind({"key", "default"});
    const Value* found = find_member(members, arguments[0], call.budget);
    return found != nullptr ? *found : call.values.size() > 1 ? arguments[1] : None{};
  }
  if (call.name != "items" && call.name != "keys" && call.name != "values") return std::nullopt;
  call.bind({});
  call.budget.spend(20 * std::ssize(members));
  List list;
  for (const auto& [key, value] : members) {
    list.push_back(call.name == "keys"     ? key
                   : call.name == "values" ? value
                                           : Value(List{key, value}, Value::Sequence::tuple));
  }
  return list;
}

}  // namespace

bool has_method(const Value& object, std::string_view name) {
  if (object.string() != nullptr) return is_among(kTextMethods, name);
  if (object.items() != nullptr) return is_among("copy count index", name);
  return object.dict() != nullptr && is_among("copy get items keys values", name);
}

Value call_method(const Value& object, const Call& call) {
  std::optional<Value> result;
  if (object.string() != nullptr) result = call_on_text(object, call);
  if (object.items() != nullptr) result = call_on_list(object, call);
  if (object.number() && call.name == "is_integer") result = std::trunc(*object.number()) == *object.number();
  if (object.dict() != nullptr) result = call_on_dict(object.dict()->members, call);
  if (object.loop() != nullptr && call.name == "cycle" && !call.values.empty())
    result = call.values[object.loop()->index % std::ssize(call.values)];
  if (!result) throw InputError("the method {} of {} is not supported.", quote(call.name), object.describe());
  return std::move(*result);
}

}  // namespace strata::data::jinja
