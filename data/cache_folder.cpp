#include "data/cache_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <vector>

#include "core/error.h"
#include "core/hash.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kNewFileTime(500);

// The user may keep other files in the folder. Strata's start with a digest.
std::vector<fs::path> own_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.find_first_not_of("0123456789abcdef") == kDigestLength && name[kDigestLength] == '.')
      files.push_back(entry->path());
  }
  return files;
}

}  // namespace

void mark_in_use(const File& file) {
  ::flock(file.descriptor(), LOCK_SH | LOCK_NB);
  const std::array<timespec, 2> accessed_now = {timespec{0, UTIME_NOW}, timespec{0, UTIME_OMIT}};
  ::futimens(file.descriptor(), accessed_now.data());
}

bool remove_unless_in_use(const fs::path& path) {
  if (!is_file(path)) return false;
  try {
    const File file = File::append_to(path);  // NFS locks a file exclusively only if it is open for writing
    if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    std::error_code ignored;
    return fs::remove(path, ignored);
  } catch (const Error&) {
    return false;  // another user's
  }
}

void remove_leftovers(const fs::path& folder, const fs::path& locked) {
  for (const fs::path& path : own_files(folder)) {
    if (path.extension() != ".partial" && path.extension() != ".lock") continue;
    const bool is_own = !locked.empty() && path.filename().string().starts_with(locked.filename().string());
    if (is_own && path.extension() == ".lock") continue;
    // A job that has just made a file has not yet opened or locked it.
    std::error_code ignored;
    const auto age = fs::file_time_type::clock::now() - fs::last_write_time(path, ignored);
    if (!is_own && age < kNewFileTime && fs::is_empty(path, ignored)) continue;
    remove_unless_in_use(path);
  }
}

void trim_cache(const fs::path& newest, int64_t limit_bytes) {
  struct Entry {
    std::pair<int64_t, int64_t> used;
    int64_t bytes;
    fs::path path;
  };
  const std::string key = newest.filename().string().substr(0, kDigestLength);
  std::vector<Entry> entries;
  int64_t total_bytes = 0;
  for (const fs::path& path : own_files(newest.parent_path())) {
    struct stat status {};
    if ((path.extension() != ".tokens" && path.extension() != ".index") || ::stat(path.c_str(), &status) != 0)
      continue;
    const bool is_newest = path.filename() == newest.filename();
    if (!is_newest && path.filename().string().starts_with(key) && remove_unless_in_use(path)) continue;
    total_bytes += status.st_size;
    if (!is_newest)
      entries.push_back({{status.st_atim.tv_sec, status.st_atim.tv_nsec}, status.st_size, path});
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total_bytes > limit_bytes && remove_unless_in_use(entry.path)) total_bytes -= entry.bytes;
  }
}

}  // namespace strata::data
