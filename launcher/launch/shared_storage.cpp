#include "launcher/launch/shared_storage.h"

#include <algorithm>

#include "job/paths.h"

namespace strata::launcher::launch {
namespace {

std::vector<std::string> shared_paths(const Job& job) {
  const Job::Data& data = job.data;
  std::vector<std::string> paths = {job.output, data.train, data.eval};
  for (const Job::Data::Source& source : data.train_sources) paths.push_back(source.path);
  for (const Job::Data::HeldOut& set : data.eval_sets) paths.push_back(set.source.path);
  for (const Job::Data::Phase& phase : data.phases) {
    for (const Job::Data::Source& source : phase.train) paths.push_back(source.path);
  }
  return paths;
}

// As a whole path, or as the start of one: a folder of it, or what comes before a glob's first wildcard.
bool names(std::string_view text, std::string_view path) {
  const size_t wildcard = path.find_first_of("*?[");
  path = path.substr(0, wildcard);
  const bool is_start = wildcard != std::string_view::npos || path.ends_with('/');
  const auto is_among = [&](size_t at, std::string_view letters) {
    return at >= text.size() || letters.find(text[at]) != std::string_view::npos;
  };
  for (size_t at = text.find(path); !path.empty() && at != std::string_view::npos;
       at = text.find(path, at + 1)) {
    if ((at == 0 || is_among(at - 1, " '")) && (is_start || is_among(at + path.size(), "/:'"))) return true;
  }
  return false;
}

}  // namespace

bool concerns_shared_storage(std::string_view cause, const Job& job,
                             const std::filesystem::path& cache_folder) {
  std::vector<std::string> paths = shared_paths(job);
  paths.push_back(cache_folder);
  return std::ranges::any_of(paths, [&](const std::string& path) {
    return !path.empty() && (names(cause, path) || names(cause, job::absolute_path(path).native()));
  });
}

}  // namespace strata::launcher::launch
