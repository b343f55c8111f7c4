#include "offload/store.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <deque>

#include "core/error.h"
#include "core/io/checksum.h"
#include "core/io/io_queue.h"
#include "core/text.h"
#include "offload/ledger.h"
#include "offload/scratch_file.h"

namespace strata::offload {
namespace {

// Enough for a fast disk. A deeper queue finishes more reads at once at the end of a call, and no transfer
// overlaps their checksums.
constexpr int kDepthPerFile = 8;
constexpr int kMostDepth = 128;

std::string listed(const std::vector<std::filesystem::path>& folders) {
  return list_of(folders, "and");
}

[[noreturn]] void refuse_size(const StoreOptions& options) {
  throw InputError(
      "Offloading needs {} of disk in {}, and {} is available{}. Free some space, or set offload.nvme_paths "
      "to folders on larger disks.",
      format_bytes(options.bytes), listed(options.folders),
      format_bytes(room_in(options.folders, options.system_calls)),
      options.folders.size() > 1 ? " when each takes an equal share" : "");
}

// Some file systems take the flag for direct I/O and then refuse the transfers, so try one each way.
void try_direct_io(ScratchFile& file, IoQueue& queue) {
  struct alignas(kIoBlockBytes) Block {
    std::byte bytes[kIoBlockBytes];
  };
  const auto block = std::make_unique<Block>();
  const auto round_trip = [&] {
    IoRequest request = {IoDirection::write, file.descriptor(), 0, block->bytes};
    const std::optional<IoFailure> failure = queue.run({&request, 1});
    request.direction = IoDirection::read;
    return failure ? failure : queue.run({&request, 1});
  };
  file.set_direct(true);
  std::optional<IoFailure> failure = round_trip();
  if (failure && failure->error == EINVAL && file.is_direct()) {
    file.set_direct(false);
    failure = round_trip();
  }
  if (failure)
    throw Error("Cannot use the scratch file in {}: {}.", file.folder().string(), failure->cause());
}

int64_t stripes_of(const Extent& extent) {
  return (extent.offset + std::ssize(extent.memory) - 1) / kStripeBytes - extent.offset / kStripeBytes + 1;
}

}  // namespace

struct Store::Shared {
  Shared(StoreOptions options, Reporter& reporter) : options(std::move(options)), reporter(reporter) {}

  IoQueue open_queue(IoEngine first) const {
    const int depth = std::min(kMostDepth, kDepthPerFile * static_cast<int>(options.folders.size()));
    return IoQueue(first, depth, options.system_calls);
  }

  // False if the disks are too full.
  bool make_files() {
    const int64_t bytes = std::max(kIoBlockBytes, share_bytes(options.bytes, std::ssize(options.folders)));
    for (const std::filesystem::path& folder : options.folders) {
      files.emplace_back(folder, SystemCalls::or_real(options.system_calls));
    }
    if (options.bytes > room_in(options.folders, options.system_calls)) return false;
    for (ScratchFile& file : files) {
      const int error = file.allocate(bytes);
      if (error == ENOSPC) return false;
      if (error != 0) {
        throw InputError(
            "Cannot claim {} for a scratch file in {}: {}. Set offload.nvme_paths to other folders.",
            format_bytes(bytes), file.folder().string(), std::generic_category().message(error));
      }
    }
    return true;
  }

  template <typename Test>
  std::vector<std::filesystem::path> folders_where(const Test& test) const {
    std::vector<std::filesystem::path> folders;
    for (const ScratchFile& file : files) {
      if (test(file)) folders.push_back(file.folder());
    }
    return folders;
  }

  std::string method() const {
    const auto buffered = folders_where([](const ScratchFile& file) { return !file.is_direct(); });
    const char* kind = buffered.empty()                  ? "direct"
                       : buffered.size() == files.size() ? "buffered"
                                                         : "partly buffered";
    return fmt::format("{} I/O through {}", kind, name_of(engine.load()));
  }

  void tell_of_fallback(const std::string& reasons) {
    if (reasons.empty() || has_told.exchange(true)) return;
    reporter.notice(fmt::format("{}, so offloading uses {}.", reasons, method()));
  }

  StoreOptions options;
  Reporter& reporter;
  std::deque<ScratchFile> files;
  Ledger ledger;
  std::atomic<IoEngine> engine = IoEngine::io_uring;  // for the next channel
  std::atomic<bool> has_told = false;
};

class Store::QueueChannel final : public Channel {
 public:
  QueueChannel(std::shared_ptr<Shared> store, IoQueue queue)
      : store_(std::move(store)), queue_(std::move(queue)) {}

  void read(std::span<const Extent> extents) override {
    cut(IoDirection::read, extents);
    checksums_.clear();
    for (const auto& [offset, memory] : extents) {
      if (memory.empty() || store_->ledger.look_up(offset, std::ssize(memory), checksums_)) continue;
      throw Error(
          "The scratch space in {} holds no extent of {} bytes at {}: it was never written, or overwritten.",
          listed(store_->options.folders), memory.size(), offset);
    }
    run({.finished = [this](size_t i) {
      if (checksum(requests_[i].memory) == checksums_[i]) return;
      fail(i, "the checksum shows that this is not what was written. The disk or the memory may be failing");
    }});
  }

  void write(std::span<const Extent> extents) override {
    cut(IoDirection::write, extents);
    checksums_.resize(requests_.size());
    for (const auto& [offset, memory] : extents) {
      if (!memory.empty()) store_->ledger.forget(offset, std::ssize(memory));
    }
    run({.started = [this](size_t i) { checksums_[i] = checksum(requests_[i].memory); }});
    std::span<const uint64_t> rest = checksums_;
    for (const Extent& extent : extents) {
      if (extent.memory.empty()) continue;
      const int64_t count = stripes_of(extent);
      store_->ledger.record(extent.offset, std::ssize(extent.memory), rest.first(count));
      rest = rest.subspan(count);
    }
  }

 private:
  // One request for each part of an extent that lies in one stripe.
  void cut(IoDirection direction, std::span<const Extent> extents) {
    requests_.clear();
    const int64_t files = std::ssize(store_->files);
    for (const auto& [offset, memory] : extents) {
      const int64_t end = offset + std::ssize(memory);
      STRATA_CHECK(offset >= 0 && end <= whole_blocks(store_->options.bytes));
      for (int64_t at = offset; at < end;) {
        const int64_t stripe = at / kStripeBytes;
        const int64_t bytes = std::min(end, (stripe + 1) * kStripeBytes) - at;
        requests_.push_back({direction, store_->files[stripe % files].descriptor(),
                             stripe / files * kStripeBytes + at % kStripeBytes,
                             memory.subspan(at - offset, bytes)});
        at += bytes;
      }
    }
  }

  [[noreturn]] void fail(size_t index, std::string_view cause) const {
    const IoRequest& request = requests_[index];
    const auto file = std::ranges::find(store_->files, request.descriptor, &ScratchFile::descriptor);
    throw Error("Cannot {} the scratch file in {}, at byte {}: {}.",
                request.direction == IoDirection::read ? "read" : "write", file->folder().string(),
                request.offset, cause);
  }

  void run(const IoQueue::Hooks& hooks) {
    if (const std::optional<IoFailure> failure = queue_.run(requests_, hooks))
      fail(failure->request, failure->cause());
  }

  std::shared_ptr<Shared> store_;
  IoQueue queue_;
  std::vector<IoRequest> requests_;
  std::vector<uint64_t> checksums_;  // by request
};

Store::Store(const StoreOptions& options, Reporter& reporter)
    : shared_(std::make_shared<Shared>(options, reporter)) {
  STRATA_CHECK(!options.folders.empty() && options.bytes >= 0);
  Shared& store = *shared_;
  if (!store.make_files()) {
    store.files.clear();  // so that their space counts as available
    refuse_size(options);
  }
  IoQueue queue = store.open_queue(options.engine.value_or(IoEngine::io_uring));
  for (ScratchFile& file : store.files) try_direct_io(file, queue);
  store.engine = queue.engine();

  std::string reasons = queue.refusals();
  const auto buffered = store.folders_where([](const ScratchFile& file) { return !file.is_direct(); });
  if (!buffered.empty()) {
    reasons +=
        fmt::format("{} I/O is refused in {}", reasons.empty() ? "Direct" : ", and direct", listed(buffered));
    // Without direct I/O, libaio does one transfer at a time.
    if (store.engine == IoEngine::libaio) store.engine = IoEngine::threads;
  }
  store.tell_of_fallback(reasons);

  const auto in_memory = store.folders_where([](const ScratchFile& file) { return file.is_in_memory(); });
  if (!in_memory.empty()) {
    reporter.notice(
        fmt::format("What is offloaded to {} stays in memory, on tmpfs, and counts against no budget. "
                    "Set offload.nvme_paths to folders on a disk.",
                    listed(in_memory)));
  }
}

std::unique_ptr<Store::Channel> Store::open_channel() {
  // A limit that allowed the first queue may not allow this one.
  IoQueue queue = shared_->open_queue(shared_->engine);
  if (!queue.refusals().empty()) shared_->engine = queue.engine();
  shared_->tell_of_fallback(queue.refusals());
  return std::make_unique<QueueChannel>(shared_, std::move(queue));
}

IoEngine Store::engine() const {
  return shared_->engine;
}

std::string Store::describe() const {
  return fmt::format("{} in {}, {}", format_bytes(shared_->options.bytes), listed(shared_->options.folders),
                     shared_->method());
}

}  // namespace strata::offload
