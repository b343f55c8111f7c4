#include "data/file_notes.h"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include "core/clock.h"
#include "core/hash.h"
#include "data/cache_file.h"

namespace strata::data {
namespace {

// Within a tick of the coarsest file system's clock, a file can change again and keep its times.
constexpr double kTickSeconds = 2;
constexpr int64_t kMostNoteBytes = 4096;

struct Stamps {
  std::string text;
  int64_t bytes = 0;
  double changed = 0;  // in Unix seconds
};

// The time of the last change of status is among them, since no program can set it back.
Stamps stamps_of(const Examination& examination) {
  Stamps stamps = {examination.purpose};
  for (const std::filesystem::path& path : examination.files) {
    struct stat status {};
    std::error_code ignored;
    if (::stat(path.c_str(), &status) != 0) stamps.text += random_name();
    stamps.text += fmt::format("\n{} {} {}.{} {}.{}", std::filesystem::absolute(path, ignored).string(),
                               status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                               status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    stamps.bytes += status.st_size;
    stamps.changed = std::max(stamps.changed, static_cast<double>(status.st_ctim.tv_sec));
  }
  return stamps;
}

// A note is its finding and that one's digest.
std::optional<std::string> read_note(const std::filesystem::path& path) {
  std::string note;
  try {
    note = read_file(path, kMostNoteBytes);
  } catch (const Error&) {
    return std::nullopt;
  }
  const std::string finding = note.substr(0, note.size() - std::min(note.size(), kDigestLength));
  return note == finding + digest(finding) ? std::optional(finding) : std::nullopt;
}

std::string find_and_note(const Examination& examination, const Stamps& stamps,
                          const std::filesystem::path& note) {
  std::this_thread::sleep_for(
      std::chrono::duration<double>(std::min(stamps.changed + kTickSeconds - unix_seconds(), kTickSeconds)));
  std::string finding = examination.find();
  try {
    if (stamps_of(examination).text == stamps.text) write_file_atomically(note, finding + digest(finding));
  } catch (const Error&) {
    return finding;  // the disk is full, or another process took the unfinished note for a leftover
  }
  return finding;
}

}  // namespace

std::vector<std::string> examine(const std::vector<Examination>& examinations,
                                 const std::filesystem::path& cache_folder, Reporter& reporter) {
  std::vector<Stamps> stamps;
  int64_t bytes = 0;
  for (const Examination& examination : examinations)
    bytes += stamps.emplace_back(stamps_of(examination)).bytes;
  std::vector<std::string> findings(examinations.size());
  if (bytes < kLargeBytes) {
    std::ranges::transform(examinations, findings.begin(),
                           [](const Examination& each) { return each.find(); });
    return findings;
  }

  const auto note_of = [&](size_t number) {
    return cache_folder / (digest(stamps[number].text) + ".v2.checked");
  };
  const auto settle_with_lock = [&](size_t number) {
    const std::optional<std::string> noted = read_note(note_of(number));
    findings[number] = noted ? *noted : find_and_note(examinations[number], stamps[number], note_of(number));
  };
  std::vector<size_t> taken;  // by other processes
  for (size_t number = 0; number < examinations.size(); ++number) {
    if (const std::optional<std::string> noted = read_note(note_of(number))) {
      findings[number] = *noted;
    } else if (const CacheLock lock(note_of(number)); lock.is_held()) {
      settle_with_lock(number);
    } else {
      taken.push_back(number);
    }
  }
  for (const size_t number : taken) {
    const CacheLock lock(note_of(number), reporter);
    settle_with_lock(number);
  }
  return findings;
}

}  // namespace strata::data
