#pragma once

// The table of job keys, for people.

#include <string>

namespace strata::job {

// For `strata train --help`.
std::string job_keys_as_help();

// For docs/reference.md.
std::string job_keys_as_markdown();

}  // namespace strata::job
