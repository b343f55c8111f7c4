#pragma once

// The values of the `checkpoint` section.

#include "job/key_types.h"

namespace strata::job::key_types {

Format<Job::Interval> interval();
Format<double> factor_or_off();
Format<Job::Checkpoint::Resume> resume_choice();
Format<std::filesystem::path> folder_or_off();
Format<std::vector<std::string>> allowed_changes();

}  // namespace strata::job::key_types
