#include "core/io/file_system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path, std::string_view verb, int cause = errno) {
  throw Error("{}: cannot {}: {}.", path.string(), verb, std::generic_category().message(cause));
}

class Descriptor : public FileSystem::Lock {
 public:
  Descriptor(const fs::path& path, int flags) : number(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() override {
    if (number >= 0) ::close(number);
  }

  const int number;
};

class RealFile final : public OpenFile {
 public:
  RealFile(File file, int mode) : OpenFile(file.path()), file_(std::move(file)), mode_(mode) {}

  int64_t size() const override { return file_.size(); }

  void resize(int64_t bytes) override {
    if (bytes > size() && ::fallocate(file_.descriptor(), 0, 0, bytes) != 0 && errno != EOPNOTSUPP &&
        errno != EINTR)
      fail(path(), "write");
    if (::ftruncate(file_.descriptor(), bytes) != 0) fail(path(), "write");
  }

  void read_at(int64_t offset, std::span<std::byte> into) override {
    file_.read_at(offset, into.data(), std::ssize(into));
  }

  void write_at(int64_t offset, std::span<const std::byte> from) override {
    if (::lseek(file_.descriptor(), offset, SEEK_SET) < 0) fail(path(), "write");
    file_.write(from.data(), std::ssize(from));
  }

  void sync() override { file_.sync(); }

  // Shared memory has no cache to bypass.
  int direct_descriptor() override {
    if (direct_) return direct_->number;
    struct statfs disk {};
    if (::fstatfs(file_.descriptor(), &disk) != 0 || disk.f_type == TMPFS_MAGIC) return -1;
    return direct_.emplace(fmt::format("/proc/self/fd/{}", file_.descriptor()), mode_ | O_DIRECT).number;
  }

 private:
  File file_;
  int mode_;
  std::optional<Descriptor> direct_;
};

class RealFileSystem final : public FileSystem {
 public:
  std::unique_ptr<OpenFile> open(const fs::path& path) override {
    return std::make_unique<RealFile>(File::open(path), O_RDONLY);
  }

  std::unique_ptr<OpenFile> open_to_write(const fs::path& path) override {
    File file = File::append_to(path);
    if (::fcntl(file.descriptor(), F_SETFL, 0) != 0) fail(path, "write");  // so that it writes anywhere
    return std::make_unique<RealFile>(std::move(file), O_WRONLY);
  }

  bool exists(const fs::path& path) override { return ::access(path.c_str(), F_OK) == 0; }

  std::vector<std::string> list(const fs::path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
      names.push_back(entry->path().filename());
    if (error && error.value() != ENOENT && error.value() != ENOTDIR) fail(folder, "read", error.value());
    std::sort(names.begin(), names.end());
    return names;
  }

  void make_folder(const fs::path& folder, Privacy privacy) override {
    if (::mkdir(folder.c_str(), privacy == Privacy::own ? 0700 : 0777) == 0) return;
    if (errno != EEXIST) fail(folder, "write");
    struct stat status {};
    if ((privacy == Privacy::own ? ::lstat : ::stat)(folder.c_str(), &status) != 0) fail(folder, "write");
    if (!S_ISDIR(status.st_mode)) fail(folder, "write", ENOTDIR);
    if (privacy == Privacy::own && status.st_uid != ::geteuid())
      throw Error("{}: cannot write: it belongs to another user.", folder.string());
  }

  void rename(const fs::path& from, const fs::path& to) override {
    if (::rename(from.c_str(), to.c_str()) == 0) return;
    const int cause = errno;
    // On NFS, a rename whose answer was lost is sent again, and then fails.
    if (cause != ENOENT || exists(from) || !exists(to)) fail(to, "write", cause);
  }

  void remove(const fs::path& path) override {
    if (::remove(path.c_str()) != 0 && errno != ENOENT) fail(path, "remove");
  }

  void sync_folder(const fs::path& folder) override {
    const Descriptor opened(folder, O_RDONLY | O_DIRECTORY);
    // Some file systems cannot sync a folder, and need not.
    if (opened.number < 0 || (::fsync(opened.number) != 0 && errno != EINVAL)) fail(folder, "write");
  }

  std::optional<int64_t> free_bytes(const fs::path& path) override {
    std::error_code unknown;
    const fs::space_info space = fs::space(existing_part(path), unknown);
    if (unknown || space.capacity == 0) return std::nullopt;
    return static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
  }

  std::unique_ptr<Lock> try_lock(const fs::path& folder) override {
    auto lock = std::make_unique<Descriptor>(folder, O_RDONLY | O_DIRECTORY);
    if (lock->number < 0 || (::flock(lock->number, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK))
      return nullptr;
    return lock;
  }
};

}  // namespace

void FileSystem::make_folders(const fs::path& folder) {
  if (exists(folder)) return;
  const fs::path whole = fs::absolute(folder.has_filename() ? folder : folder.parent_path());
  make_folders(whole.parent_path());
  make_folder(whole, Privacy::usual);
  sync_folder(whole.parent_path());
}

void FileSystem::remove_all(const fs::path& path) {
  // First by itself, so that a link goes and what it leads to stays.
  try {
    return remove(path);
  } catch (const Error&) {
    for (const std::string& name : list(path)) remove_all(path / name);
  }
  remove(path);
}

void FileSystem::write_file(const fs::path& path, std::string_view contents) {
  const std::unique_ptr<OpenFile> file = open_to_write(path);
  file->resize(std::ssize(contents));
  file->write_at(0, std::as_bytes(std::span(contents)));
  file->sync();
}

std::string FileSystem::read_file(const fs::path& path, int64_t limit_bytes) {
  const std::unique_ptr<OpenFile> file = open(path);
  const int64_t bytes = file->size();
  if (bytes > limit_bytes) {
    throw InputError("{}: the file is {}, and the limit for its kind is {}.", path.string(),
                     format_bytes(bytes), format_bytes(limit_bytes));
  }
  std::string contents(bytes, '\0');
  file->read_at(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

FileSystem& real_file_system() {
  static RealFileSystem system;
  return system;
}

}  // namespace strata
