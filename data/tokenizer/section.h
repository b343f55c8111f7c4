#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"

namespace strata::data {

// A value in a JSON file that knows where it is, for messages. A missing member is a null section, and a
// value of the wrong type an InputError. Keeps a reference to the value.
class Section {
 public:
  Section(const Json& value, std::string file) : value_(&value), file_(std::move(file)) {}

  Section operator[](std::string_view key) const;
  bool is_null() const { return value_ == nullptr || value_->is_null(); }
  bool is_text() const { return !is_null() && value_->string() != nullptr; }
  bool is_object() const { return !is_null() && value_->object() != nullptr; }
  bool is_list() const { return !is_null() && value_->array() != nullptr; }

  const std::string& text() const;
  const std::string& character() const;  // text of one character
  bool flag(bool if_null) const;
  int32_t token_id() const;
  std::vector<Section> items() const;                            // none if null
  std::vector<std::pair<std::string, Section>> members() const;  // none if null

  // Whether the member is there, even as null.
  bool exists() const { return value_ != nullptr; }

  // The steps of a pipeline stage: none if null, those under `key` for a "Sequence", else itself.
  std::vector<Section> steps(std::string_view key) const;

  // "FILE: NAME `problem`"
  [[noreturn]] void refuse(std::string_view problem) const;
  [[noreturn]] void refuse_unsupported(std::string_view supported) const;

 private:
  Section(const Json* value, std::string file, std::string name)
      : value_(value), file_(std::move(file)), name_(std::move(name)) {}

  const Json* value_;
  std::string file_;
  std::string name_;
};

}  // namespace strata::data
