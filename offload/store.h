#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/io/io_engine.h"
#include "core/io/system_calls.h"
#include "core/reporter.h"
#include "offload/disk_space.h"

namespace strata::offload {

struct StoreOptions {
  std::vector<std::filesystem::path> folders;  // at least one; made if missing
  std::optional<IoEngine> engine;              // the first to try
  int64_t bytes = 0;
  SystemCalls* system_calls = nullptr;  // for tests; must outlive the store
};

// `offset` and `memory.data()` are multiples of 4 KiB. The size is free, but memory may be touched, and the
// store is used, up to the next multiple.
struct Extent {
  int64_t offset = 0;
  std::span<std::byte> memory;
};

// Scratch space on disk: one range of bytes, striped over a nameless file in each folder.
class Store {
 public:
  // One thread's way to the store. Channels work at the same time, on extents that do not overlap.
  // Calls block. A failure is an Error that names the folder, and leaves nothing in flight.
  class Channel {
   public:
    virtual ~Channel() = default;

    // Each extent has the offset and size of its last write, and is checked against what was written.
    virtual void read(std::span<const Extent> extents) = 0;
    // Ends the life of every earlier extent that these overlap, even if it fails.
    virtual void write(std::span<const Extent> extents) = 0;
  };

  // Claims all the space now. Too little of it, or a folder that cannot be used, is an InputError.
  Store(const StoreOptions& options, Reporter& reporter);

  // A channel keeps the files open. The reporter may get a notice during this call, so it must still exist.
  std::unique_ptr<Channel> open_channel();

  IoEngine engine() const;
  std::string describe() const;  // "1.50 GiB in /a and /b, direct I/O through io_uring"

 private:
  struct Shared;
  class QueueChannel;

  std::shared_ptr<Shared> shared_;
};

}  // namespace strata::offload
