#pragma once

// The table of job keys, for people.

#include <string>

namespace strata {

// For `strata train --help`.
std::string job_keys_as_help();

// The two tables of docs/reference.md: the keys that work, and the keys of features that Strata lacks.
std::string job_keys_as_markdown();
std::string unsupported_keys_as_markdown();

}  // namespace strata
