#pragma once

#include "job/key_types.h"

namespace strata::job::key_types {

// parallel.stages. A fault inside a stage is an InputError that names the member.
Format<std::vector<Job::Stage>> stage_list();

}  // namespace strata::job::key_types
