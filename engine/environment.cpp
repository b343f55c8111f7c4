#include "engine/environment.h"

#include <unistd.h>

#include <cstdlib>

namespace strata::engine {
namespace {

std::filesystem::path variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::filesystem::path default_cache_folder() {
  if (auto folder = variable("STRATA_CACHE"); !folder.empty()) return folder;
  if (const auto folder = variable("XDG_CACHE_HOME"); !folder.empty()) return folder / "strata";
  if (const auto folder = variable("HOME"); !folder.empty()) return folder / ".cache" / "strata";
  return std::filesystem::temp_directory_path() / ("strata-" + std::to_string(::getuid()));
}

}  // namespace

Environment Environment::from_process() {
  return {.hub = models::HubSettings::from_environment(),
          .cache_folder = default_cache_folder(),
          .cache_limit = variable("STRATA_CACHE_LIMIT"),
          .bound_by_mpirun = variable("OMPI_MCA_orte_bound_at_launch") == "1"};
}

}  // namespace strata::engine
