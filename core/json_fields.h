#pragma once

// Members of JSON objects, where a value of another type counts as absent.

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace strata {

// Null if there is none.
inline const Json& member_at(const Json& object, std::string_view key) {
  static const Json absent;
  const Json* value = object.find(key);
  return value != nullptr ? *value : absent;
}

inline double number_of(const Json& value, double fallback) {
  if (value.integer() != nullptr) return static_cast<double>(*value.integer());
  return value.real() != nullptr ? *value.real() : fallback;
}

inline double number_at(const Json& object, std::string_view key, double fallback) {
  return number_of(member_at(object, key), fallback);
}

// A view into `object`, or `fallback`.
inline std::string_view text_at(const Json& object, std::string_view key, std::string_view fallback = "") {
  const std::string* text = member_at(object, key).string();
  return text != nullptr ? std::string_view(*text) : fallback;
}

inline bool is_true_at(const Json& object, std::string_view key) {
  const bool* flag = member_at(object, key).boolean();
  return flag != nullptr && *flag;
}

inline std::span<const Json> items_at(const Json& object, std::string_view key) {
  const Json::Array* items = member_at(object, key).array();
  return items != nullptr ? std::span(*items) : std::span<const Json>();
}

inline Json without(const Json& object, const std::vector<std::string_view>& keys) {
  Json::Object members = *object.object();
  std::erase_if(members, [&](const auto& member) { return std::ranges::count(keys, member.first) > 0; });
  return members;
}

}  // namespace strata
