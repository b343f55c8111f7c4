#pragma once

// Members of other programs' JSON files, where a value of another type counts as absent.

#include <string>
#include <string_view>

#include "core/json.h"

namespace strata::models {

inline double number_at(const Json& object, std::string_view key, double fallback) {
  const Json* value = object.find(key);
  if (value != nullptr && value->integer() != nullptr) return static_cast<double>(*value->integer());
  return value != nullptr && value->real() != nullptr ? *value->real() : fallback;
}

inline std::string text_at(const Json& object, std::string_view key, const std::string& fallback) {
  const Json* value = object.find(key);
  return value != nullptr && value->string() != nullptr ? *value->string() : fallback;
}

}  // namespace strata::models
