// How the arguments of a call meet its parameters.

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"

namespace strata::data::jinja {

const Value* Call::named(std::string_view keyword) const {
  budget.spend(std::ssize(keywords));
  const auto found = std::ranges::find(keywords, keyword);
  return found != keywords.end() ? &values[positional() + (found - keywords.begin())] : nullptr;
}

List Call::bind(std::span<const std::string_view> parameters) const {
  if (positional() > parameters.size())
    throw InputError("{} takes at most {}.", quote(name), count_of(std::ssize(parameters), "argument"));
  budget.spend(std::ssize(parameters) * (1 + std::ssize(keywords)));
  List bound(values.begin(), values.end() - std::ssize(keywords));
  bound.resize(parameters.size());
  for (size_t i = 0; i < keywords.size(); ++i) {
    const auto found = std::ranges::find(parameters, keywords[i]);
    if (found == parameters.end())
      throw InputError("the argument {} of {} is not supported.", quote(keywords[i]), quote(name));
    bound[found - parameters.begin()] = values[positional() + i];
  }
  return bound;
}

List bind_macro_arguments(const Call& call, std::span<const std::string_view> parameters,
                          std::span<const std::string> implicit) {
  if (implicit.empty()) return call.bind(parameters);
  const auto uses = [&](std::string_view name) { return std::ranges::count(implicit, name) > 0; };
  const auto named = call.values.begin() + static_cast<ptrdiff_t>(call.positional());
  const auto extra = uses("varargs") && call.positional() > parameters.size()
                         ? call.values.begin() + std::ssize(parameters)
                         : named;
  List values(call.values.begin(), extra);
  std::vector<std::string> keywords;
  Members others;
  Value caller = Undefined{"caller"};
  call.budget.spend(std::ssize(call.values) * (8 + std::ssize(parameters)));
  for (ptrdiff_t i = 0; i < std::ssize(call.keywords); ++i) {
    const std::string& keyword = call.keywords[i];
    if (keyword == "caller" && uses("caller")) {
      caller = named[i];
    } else if (uses("kwargs") && std::ranges::count(parameters, keyword) == 0) {
      others.emplace_back(keyword, named[i]);
    } else {
      keywords.push_back(keyword);
      values.push_back(named[i]);
    }
  }
  List bound = Call{call.name, std::move(values), keywords, call.budget}.bind(parameters);
  for (const std::string& name : implicit)
    bound.push_back(name == "caller"   ? caller
                    : name == "kwargs" ? Value(others)
                                       : Value(List(extra, named), Value::Sequence::tuple));
  return bound;
}

}  // namespace strata::data::jinja
