#pragma once

// Members of JSON objects, where a value of another type counts as absent.

#include <span>
#include <string>
#include <string_view>

#include "core/json.h"

namespace strata::models {

// Null if there is none.
inline const Json& member_at(const Json& object, std::string_view key) {
  static const Json absent;
  const Json* value = object.find(key);
  return value != nullptr ? *value : absent;
}

inline double number_at(const Json& object, std::string_view key, double fallback) {
  const Json& value = member_at(object, key);
  if (value.integer() != nullptr) return static_cast<double>(*value.integer());
  return value.real() != nullptr ? *value.real() : fallback;
}

inline std::string text_at(const Json& object, std::string_view key, const std::string& fallback = "") {
  const std::string* text = member_at(object, key).string();
  return text != nullptr ? *text : fallback;
}

inline bool is_true_at(const Json& object, std::string_view key) {
  const bool* flag = member_at(object, key).boolean();
  return flag != nullptr && *flag;
}

inline std::span<const Json> items_at(const Json& object, std::string_view key) {
  const Json::Array* items = member_at(object, key).array();
  return items != nullptr ? std::span(*items) : std::span<const Json>();
}

}  // namespace strata::models
