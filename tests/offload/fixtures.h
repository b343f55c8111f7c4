#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "core/io/io_queue.h"
#include "core/io/system_calls.h"
#include "tests/support.h"

namespace strata {

// Aligned memory, with room up to the end of its last block. Each seed gives other bytes, and no two words
// match.
class Blocks {
 public:
  explicit Blocks(int64_t bytes, uint64_t seed = 0)
      : words_(static_cast<uint64_t*>(std::aligned_alloc(kIoBlockBytes, whole_blocks(bytes)))),
        bytes_(bytes) {
    uint64_t* words = words_.get();
    const int64_t count = whole_blocks(bytes) / 8;
    for (int64_t i = 0; i < count; ++i) words[i] = ((seed << 40) + seed + i) * 0x9e3779b97f4a7c15;
  }

  std::span<std::byte> span() const { return {reinterpret_cast<std::byte*>(words_.get()), bytes_}; }
  bool operator==(const Blocks& other) const {
    return bytes_ == other.bytes_ && std::memcmp(words_.get(), other.words_.get(), bytes_) == 0;
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<uint64_t, Free> words_;
  size_t bytes_;
};

// The real system calls, but for those that a test replaces.
struct FaultyCalls : SystemCalls {
  int open(const std::filesystem::path& path, int flags) override {
    if ((flags & O_TMPFILE) == O_TMPFILE && nameless_error != 0) return -nameless_error;
    return opened.emplace_back(SystemCalls::open(path, flags));
  }
  int allocate(int descriptor, int64_t bytes) override {
    return allocate_error != 0 ? -allocate_error : SystemCalls::allocate(descriptor, bytes);
  }
  int set_direct(int descriptor, bool is_direct) override {
    return direct_error != 0 ? -direct_error : SystemCalls::set_direct(descriptor, is_direct);
  }
  int64_t free_bytes(const std::filesystem::path& folder) override {
    return disk_free_bytes ? *disk_free_bytes : SystemCalls::free_bytes(folder);
  }
  int before_setup(IoEngine engine) override { return on_setup ? on_setup(engine) : 0; }
  int64_t before_transfer(const IoRequest& attempt) override {
    return on_attempt ? on_attempt(attempt) : std::ssize(attempt.memory);
  }
  void after_transfer(const IoRequest& moved) override {
    if (on_moved) on_moved(moved);
  }

  std::vector<int> opened;
  int nameless_error = 0;
  int allocate_error = 0;
  int direct_error = 0;
  std::optional<int64_t> disk_free_bytes;
  std::function<int(IoEngine)> on_setup;
  std::function<int64_t(const IoRequest&)> on_attempt;
  std::function<void(const IoRequest&)> on_moved;
};

inline bool is_available(IoEngine engine) {
  return why_unavailable(engine).empty();
}

inline bool has_direct_io(const std::filesystem::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDWR | O_TMPFILE | O_DIRECT, 0600);
  return descriptor >= 0 && ::close(descriptor) == 0;
}

inline std::string engine_name(const testing::TestParamInfo<IoEngine>& info) {
  return std::string(name_of(info.param));
}

}  // namespace strata
