#pragma once

// Most fields that a row's form does not read are notes about the row. Some hold a part of it, or say how to
// train on it, and passing over those would train the wrong thing.

#include <string>
#include <string_view>

#include "core/json.h"
#include "data/readers/reader.h"
#include "data/readers/row_forms.h"

namespace strata::data {

// Such as "question", "context" or "Response".
bool is_named_like_content(std::string_view name);

struct UnusedFields {
  // By its name alone. Only such fields need be given below.
  static bool may_matter(std::string_view name, const RowForm& form);

  // The name of a field that says not to train on the row, or "".
  std::string mark_against_training() const;

  // Refuses the row if it has content that is in none of the fields that are read, or chooses its targets in
  // a way that Strata does not follow.
  void refuse_losses() const;

  const RowForm& form;
  const Json& used;     // under Strata's names
  Json::Object fields;  // as the row spells them; none is null
  const RowOptions& options;
  const FileLine& line;
};

}  // namespace strata::data
