#pragma once

// Python's two ways to put values into text.

#include <string>
#include <string_view>

#include "data/jinja/builtins.h"

namespace strata::data::jinja {

// text.format(...) or text.format_map(mapping), as the call's name says.
std::string format_with_braces(std::string_view text, const Call& call);

// text % arguments
std::string format_with_percent(std::string_view text, const Value& arguments, Budget& budget);

}  // namespace strata::data::jinja
