#include "data/held_file.h"

#include <sys/stat.h>

#include "core/hash.h"

namespace strata::data {

HeldFile::HeldFile(const std::filesystem::path& path)
    : path_(path), file_(File::open(path)), stamp_(stamp_of(*file_)) {}

HeldFile::Stamp HeldFile::stamp_of(const File& file) {
  struct stat status {};
  if (::fstat(file.descriptor(), &status) != 0) return {};
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void HeldFile::copy_into(const std::filesystem::path& folder) {
  const std::filesystem::path name =
      folder / fmt::format("{}.{}.partial", digest(path_.string()), random_name());
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  try {
    File writer = File::create(name), reader = File::open(name);
    std::filesystem::remove(name, ignored);
    copy_bytes(*this, size(), writer);
    writer.sync();  // so that its time is final, on NFS too
    stamp_ = stamp_of(reader);
    file_ = std::move(reader);
  } catch (const Error&) {
    return;  // the original serves, and a change to it is noticed
  }
}

void HeldFile::read_at(int64_t offset, void* into, int64_t bytes) const {
  std::string cause = "it has changed";
  try {
    const std::optional<File> reopened = file_ ? std::nullopt : std::optional(File::open(path_));
    const File& file = file_ ? *file_ : *reopened;
    file.read_at(offset, into, bytes);
    if (stamp_of(file) == stamp_) return;  // after the read, as a write sets the time before the bytes
  } catch (const Error& problem) {
    cause = problem.what();
    if (cause.ends_with('.')) cause.pop_back();
  }
  throw DataLostError(
      "{}: the job's data is no longer what it began with ({}). Put the file back, and run the same command.",
      path_.string(), cause);
}

}  // namespace strata::data
