#include "core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "core/access_error.h"
#include "core/text.h"

namespace strata {
namespace {

std::string last_cause() {
  return std::generic_category().message(errno);
}

bool is_matter_of_access(int cause) {
  return cause == EMFILE || cause == ENFILE || cause == ENOMEM || cause == EAGAIN || cause == ESTALE ||
         cause == ETIMEDOUT || cause == ENOTCONN || cause == EACCES;
}

int open_for_writing(const std::filesystem::path& path, int mode) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | mode, 0666);
  if (descriptor < 0) throw Error("{}: cannot write: {}.", path.string(), last_cause());
  return descriptor;
}

}  // namespace

File File::open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file(path, ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.descriptor_ < 0 || ::fstat(file.descriptor_, &status) != 0) {
    if (is_matter_of_access(errno)) throw AccessError("{}: cannot read: {}.", path.string(), last_cause());
    throw InputError("{}: cannot read: {}.", path.string(), last_cause());
  }
  if (!S_ISREG(status.st_mode)) {
    throw InputError("{}: cannot read: it is {}.", path.string(),
                     S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
  }
  return file;
}

File File::create(const std::filesystem::path& path) {
  return {path, open_for_writing(path, O_TRUNC)};
}

File File::append_to(const std::filesystem::path& path) {
  return {path, open_for_writing(path, O_APPEND)};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) throw Error("{}: cannot read: {}.", path_.string(), last_cause());
  return status.st_size;
}

void File::read_at(int64_t offset, void* into, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = ::pread(descriptor_, static_cast<char*>(into) + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      throw Error("{}: cannot read: {}.", path_.string(), got == 0 ? "the file ends early" : last_cause());
    }
    done += got;
  }
}

std::string File::read_at(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read_at(offset, text.data(), bytes);
  return text;
}

void File::write(const void* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put = ::write(descriptor_, static_cast<const char*>(from) + done, bytes - done);
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) throw Error("{}: cannot write: {}.", path_.string(), last_cause());
    done += put;
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) throw Error("{}: cannot write: {}.", path_.string(), last_cause());
}

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

std::filesystem::path existing_part(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::path part = std::filesystem::absolute(path, ignored);
  while (part.has_relative_path() && !path_exists(part)) part = part.parent_path();
  return part;
}

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string read_file(const std::filesystem::path& path, int64_t limit_bytes) {
  const File file = File::open(path);
  const int64_t bytes = file.size();
  if (bytes > limit_bytes) {
    throw InputError("{}: the file is {}, and the limit for its kind is {}.", path.string(),
                     format_bytes(bytes), format_bytes(limit_bytes));
  }
  return file.read_at(0, bytes);
}

void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path temporary = fmt::format("{}.{}.partial", path.string(), ::getpid());
  try {
    File file = File::create(temporary);
    file.write(contents);
    file.sync();
    if (std::rename(temporary.c_str(), path.c_str()) != 0) {
      throw Error("{}: cannot write: {}.", path.string(), last_cause());
    }
  } catch (const Error&) {
    ::unlink(temporary.c_str());
    throw;
  }
}

}  // namespace strata
