#pragma once

#include <cstdint>
#include <filesystem>

#include "core/io/system_calls.h"

namespace strata::offload {

// A file without a name: no other job can meet it, and the kernel frees it however this process ends.
class ScratchFile {
 public:
  // Makes the folder too. A failure is an InputError.
  ScratchFile(std::filesystem::path folder, SystemCalls& calls);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  // Gives the file its full size, since a write that extends it would not be asynchronous. Returns 0 or an
  // errno.
  [[nodiscard]] int allocate(int64_t bytes);
  // Where the file system refuses direct I/O, the file stays buffered.
  void set_direct(bool is_direct);

  const std::filesystem::path& folder() const { return folder_; }
  int descriptor() const { return descriptor_; }
  bool is_direct() const { return is_direct_; }
  bool is_in_memory() const;  // on tmpfs or ramfs

 private:
  std::filesystem::path folder_;
  SystemCalls& calls_;
  int descriptor_ = -1;
  bool is_direct_ = false;
};

}  // namespace strata::offload
