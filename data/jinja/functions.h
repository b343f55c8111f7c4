#pragma once

// The functions that every template has.

#include <chrono>
#include <deque>
#include <string_view>

#include "data/jinja/builtins.h"

namespace strata::data::jinja {

// For one rendering, whose namespaces it owns.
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
