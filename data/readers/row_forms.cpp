#include "data/readers/row_forms.h"

#include <algorithm>

namespace strata::data {

std::string_view column_meant(std::string_view name, const RowOptions& options) {
  if (options.ignores(name)) return {};
  for (const auto& [own, theirs] : options.columns) {
    if (is_same_name(name, theirs) && own != "role" && own != "content") return own;
  }
  for (const std::string_view own : std::span(kColumnNames).first(kRowColumns)) {
    if (is_same_name(name, own)) return own;
  }
  return {};
}

bool starts_a_form(std::string_view name) {
  return std::ranges::any_of(kForms, [&](const RowForm& form) { return form.marks.front() == name; });
}

bool names_a_form(std::span<const std::string> columns, const RowOptions& options) {
  const auto is_there = [&](std::string_view mark) {
    return mark.empty() || std::ranges::any_of(columns, [&](const std::string& column) {
             return column_meant(column, options) == mark;
           });
  };
  return std::ranges::any_of(kForms,
                             [&](const RowForm& form) { return std::ranges::all_of(form.marks, is_there); });
}

}  // namespace strata::data
