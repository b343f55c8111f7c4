// What follows `is`.

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

constexpr std::string_view kTests =
    "!= < <= == > >= boolean callable defined divisibleby eq equalto even false filter float ge greaterthan "
    "gt in integer iterable le lessthan lower lt mapping ne none number odd sameas sequence string test true "
    "undefined upper";

std::optional<bool> test_type(const Value& input, std::string_view name) {
  const bool is_container = input.string() || input.items() || input.dict() || input.is_undefined();
  if (name == "defined" || name == "undefined") return input.is_undefined() == (name == "undefined");
  if (name == "none") return input.is_none();
  if (name == "string") return input.string() != nullptr;
  if (name == "mapping") return input.dict() != nullptr;
  if (name == "iterable") return is_container || input.loop() != nullptr;
  if (name == "sequence")
    return is_container && !(input.items() && input.items()->kind == Value::Sequence::generator);
  if (name == "boolean") return input.boolean() != nullptr;
  if (name == "true" || name == "false")
    return input.boolean() != nullptr && *input.boolean() == (name == "true");
  if (name == "number") return input.number().has_value();
  if (name == "integer") return input.integer() && input.boolean() == nullptr;
  if (name == "float") return input.real() != nullptr;
  if (name == "callable") return input.function() != nullptr || input.is_undefined();
  if (name == "odd" || name == "even") return (input.as_integer() % 2 == 0) == (name == "even");
  if (name == "filter") return input.string() != nullptr && is_filter(*input.string());
  if (name == "test") return input.string() != nullptr && is_among(kTests, *input.string());
  return std::nullopt;
}

}  // namespace

bool apply_test(const Value& input, const Call& call) {
  if (const std::optional<bool> result = test_type(input, call.name)) {
    call.bind({});
    return *result;
  }
  if (call.name == "lower" || call.name == "upper")
    return method(to_text(input, call.budget), call.name == "lower" ? "islower" : "isupper", {}, call.budget)
        .is_true();
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : kComparisons) {
    if (call.name == word || call.name == symbol)
      return operate(symbol, input, call.bind({word == "in" ? "seq" : "other"})[0], call.budget).is_true();
  }
  if (call.name == "divisibleby") return !operate("%", input, call.bind({"num"})[0], call.budget).is_true();
  if (call.name != "sameas") throw InputError("the test {} is not supported.", quote(call.name));
  const Value other = call.bind({"other"})[0];
  if (other.dict() != nullptr || other.items() != nullptr)
    return input.dict() == other.dict() && input.items() == other.items();
  return input.describe() == other.describe() && are_equal(input, other, call.budget);
}

}  // namespace strata::data::jinja
