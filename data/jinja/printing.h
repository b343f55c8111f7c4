#pragma once

// Values as text, to the letter as Python writes them.

#include <optional>
#include <string>

#include "data/jinja/value.h"

namespace strata::data::jinja {

// str(value); an undefined value is empty.
std::string to_text(const Value& value, Budget& budget);

// repr(value)
std::string to_repr(const Value& value, Budget& budget);

// The arguments of json.dumps.
struct JsonStyle {
  bool is_ascii = false;
  bool sorts_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ";
  std::string colon = ": ";
};

std::string to_json_text(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace strata::data::jinja
