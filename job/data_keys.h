#pragma once

#include "job/key_types.h"

namespace strata::job {

// What the keys say about reading the rows of one source.
RowOptions row_options(const Job::Data::Source& source, const Job::Data& data);

}  // namespace strata::job
