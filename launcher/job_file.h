#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "job/job.h"

namespace strata::launcher {

// Reads a job file, then applies each "KEY=VALUE" in turn. Paths in the file start at the file, and those in
// an override at the working directory. Bad input is an InputError; missing keys are left to `validate`.
Job read_job(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});

// The same without a file.
Job job_of_overrides(const std::vector<std::string>& overrides);

}  // namespace strata::launcher
