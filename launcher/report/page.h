#pragma once

#include <filesystem>

namespace strata::launcher::report {

// Writes report.html into a run folder, and gives its path. The page has no script and fetches nothing.
std::filesystem::path write_page(const std::filesystem::path& run_folder);

}  // namespace strata::launcher::report
