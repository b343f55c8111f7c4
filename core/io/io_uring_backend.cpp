#include <liburing.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/io/backend.h"

namespace strata::io {
namespace {

// No buffer is registered, so only the ring's few pages count against the limit on locked memory.
class IoUringBackend final : public Backend {
 public:
  explicit IoUringBackend(int depth) {
    waiting_.reserve(depth);
    refused_.reserve(depth);
    throw_if_refused(io_uring_queue_init(depth, &ring_, 0));
  }
  IoUringBackend(const IoUringBackend&) = delete;
  IoUringBackend& operator=(const IoUringBackend&) = delete;
  ~IoUringBackend() override { io_uring_queue_exit(&ring_); }

  // A sandbox may allow a ring and forbid its use, and kernels before 5.6 have no plain reads and writes.
  void check() {
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0)
      throw std::system_error(ENOSYS, std::generic_category());
    throw_if_refused(enter(0));
  }

  void add(int slot, const IoRequest& attempt) override {
    // An entry that the kernel refused stays in the ring, so the ring submits nothing more.
    if (failure_ != 0) return refused_.push_back({slot, failure_});
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    STRATA_CHECK(entry != nullptr);
    io_uring_prep_rw(attempt.direction == IoDirection::read ? IORING_OP_READ : IORING_OP_WRITE, entry,
                     attempt.descriptor, attempt.memory.data(), attempt.memory.size(), attempt.offset);
    entry->user_data = slot;
    waiting_.push_back(slot);
  }

  void start() override {
    Patience patience;
    while (!waiting_.empty()) {
      const int result = io_uring_submit(&ring_);
      if (result > 0) {
        waiting_.erase(waiting_.begin(), waiting_.begin() + result);
      } else if (const int error = result == 0 ? -EAGAIN : result; !patience.waits_out(error)) {
        failure_ = error;
        for (const int slot : waiting_) refused_.push_back({slot, failure_});
        waiting_.clear();
      }
    }
  }

  void collect(int at_least, std::vector<Outcome>& outcomes) override {
    at_least -= static_cast<int>(refused_.size());
    outcomes.insert(outcomes.end(), refused_.begin(), refused_.end());
    refused_.clear();
    for (;;) {
      io_uring_cqe* entry = nullptr;
      for (; io_uring_peek_cqe(&ring_, &entry) == 0; --at_least) {
        outcomes.push_back({static_cast<int>(entry->user_data), entry->res});
        io_uring_cqe_seen(&ring_, entry);
      }
      if (at_least <= 0) return;
      const int result = enter(at_least);
      STRATA_CHECK(result >= 0 || result == -EINTR);
    }
  }

 private:
  // Sleeps until the ring holds `completions`. Unlike liburing's waits, it never submits.
  int enter(int completions) const {
    const int64_t result =
        ::syscall(SYS_io_uring_enter, ring_.ring_fd, 0, completions, IORING_ENTER_GETEVENTS, nullptr, 0);
    return result < 0 ? -errno : 0;
  }

  io_uring ring_ = {};
  std::vector<int> waiting_;  // slots in the ring that the kernel has not taken
  std::vector<Outcome> refused_;
  int failure_ = 0;
};

}  // namespace

std::unique_ptr<Backend> open_io_uring(int depth) {
  auto backend = std::make_unique<IoUringBackend>(depth);
  backend->check();
  return backend;
}

}  // namespace strata::io
