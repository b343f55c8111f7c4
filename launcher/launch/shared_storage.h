#pragma once

#include <filesystem>
#include <string_view>

#include "job/job.h"

namespace strata::launcher::launch {

// Whether a rank's error is about a file that all hosts use: one in the run folder, of the data, or in the
// cache of its tokens. Only its text reaches `strata launch`, and every error about a file names that file.
bool concerns_shared_storage(std::string_view cause, const Job& job,
                             const std::filesystem::path& cache_folder);

}  // namespace strata::launcher::launch
