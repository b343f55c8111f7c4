#pragma once

// The types of the keys in `data` that are more than a scalar.

#include <chrono>

#include "job/key_types.h"

namespace strata::job::key_types {

KeyType training_data();
KeyType column_names();
KeyType role_names();
KeyType template_variables();
Format<std::string> template_file();
Format<std::chrono::year_month_day> date();
Format<std::string> text_encoding();
Format<double> fraction_or_off();

}  // namespace strata::job::key_types

namespace strata::job {

// What the keys say about reading the rows of one source.
RowOptions row_options(const Job::Data::Source& source, const Job::Data& data);

}  // namespace strata::job
