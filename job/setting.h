#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace strata::job {

// A value as the user wrote it, before its key gives it a type. The launcher makes these from YAML.
struct Setting {
  enum class Kind : uint8_t { null, scalar, list, map };

  static Setting bare(std::string text);    // a number, a flag or a keyword
  static Setting quoted(std::string text);  // text, whatever it looks like

  bool is_empty() const { return kind != Kind::scalar && items.empty(); }
  bool is_auto() const;

  // The member of a map, or null.
  const Setting* find(std::string_view member) const;

  // The items of a list. Any other value counts as a list of one.
  std::span<const Setting> as_list() const;

  Kind kind = Kind::null;
  std::string text;  // of a scalar
  bool is_quoted = false;
  std::vector<Setting> items;  // of a list or a map
  std::string name;            // its key, if it is in a map
  std::string origin;          // "job.yaml:14"
};

// Bare scalars become numbers and flags where they look like them. A repeated key is an InputError.
Json to_json(const Setting& setting);
Setting from_json(const Json& json);

// YAML on one line.
std::string to_flow_yaml(const Setting& setting);

// For a message: "'fast'", "empty", "'[1, 2]'".
std::string describe(const Setting& setting);

}  // namespace strata::job
