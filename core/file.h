#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace strata {

// An open file. Failing to open for reading is an InputError and any other failure an Error; each names the
// path and the cause.
class File {
 public:
  static File open(const std::filesystem::path& path);    // a regular file, for reading
  static File create(const std::filesystem::path& path);  // for writing; empties an existing file
  static File append_to(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  // Reads exactly `bytes`. Safe from several threads at once.
  void read_at(int64_t offset, void* into, int64_t bytes) const;
  std::string read_at(int64_t offset, int64_t bytes) const;
  void write(const void* from, int64_t bytes);
  void write(std::string_view text) { write(text.data(), static_cast<int64_t>(text.size())); }
  void sync();

 private:
  File(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// Writes the first `bytes` of `from`, which has a `read_at` as File has.
template <typename Source>
void copy_bytes(const Source& from, int64_t bytes, File& to) {
  std::string block(std::min(bytes, int64_t{1} << 20), '\0');
  for (int64_t done = 0; done < bytes; done += std::ssize(block)) {
    block.resize(std::min<int64_t>(std::ssize(block), bytes - done));
    from.read_at(done, block.data(), std::ssize(block));
    to.write(block);
  }
}

// Whether anything has this name. A dangling link counts, so that opening it reports the real fault.
bool is_present(const std::filesystem::path& path);

// These follow links, and are false too where the file system cannot tell.
bool path_exists(const std::filesystem::path& path);
bool is_file(const std::filesystem::path& path);
bool is_folder(const std::filesystem::path& path);

// The path, or the nearest above it that exists. It is absolute.
std::filesystem::path existing_part(const std::filesystem::path& path);

// 16 hexadecimal digits that no other process will choose, on any host.
std::string random_name();

// The whole file. One larger than `limit_bytes` is refused unread.
std::string read_file(const std::filesystem::path& path, int64_t limit_bytes);

// After a crash the path holds its old contents or the new.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace strata
