#include <libaio.h>

#include <cerrno>

#include "core/error.h"
#include "core/io/backend.h"

namespace strata::io {
namespace {

class LibaioBackend final : public Backend {
 public:
  explicit LibaioBackend(int depth) : blocks_(depth), events_(depth) {
    waiting_.reserve(depth);
    refused_.reserve(depth);
    throw_if_refused(io_setup(depth, &context_));
  }
  LibaioBackend(const LibaioBackend&) = delete;
  LibaioBackend& operator=(const LibaioBackend&) = delete;
  ~LibaioBackend() override { io_destroy(context_); }

  // A sandbox may allow a context and forbid its use.
  void check() { throw_if_refused(io_submit(context_, 0, nullptr)); }

  void add(int slot, const IoRequest& attempt) override {
    const auto prepare = attempt.direction == IoDirection::read ? io_prep_pread : io_prep_pwrite;
    prepare(&blocks_[slot], attempt.descriptor, attempt.memory.data(), attempt.memory.size(), attempt.offset);
    waiting_.push_back(&blocks_[slot]);
  }

  // The kernel may take only the first few, and an error is that of the first it did not take.
  void start() override {
    Patience patience;
    for (int64_t taken = 0; taken < std::ssize(waiting_);) {
      const int result = io_submit(context_, std::ssize(waiting_) - taken, &waiting_[taken]);
      if (result > 0) {
        taken += result;
      } else if (const int error = result == 0 ? -EAGAIN : result; !patience.waits_out(error)) {
        refused_.push_back({slot_of(waiting_[taken++]), error});
      }
    }
    waiting_.clear();
  }

  void collect(int at_least, std::vector<Outcome>& outcomes) override {
    at_least -= static_cast<int>(refused_.size());
    outcomes.insert(outcomes.end(), refused_.begin(), refused_.end());
    refused_.clear();
    while (at_least > 0) {
      const int count = io_getevents(context_, at_least, std::ssize(events_), events_.data(), nullptr);
      if (count == -EINTR) continue;
      STRATA_CHECK(count >= 0);
      for (int i = 0; i < count; ++i) {
        outcomes.push_back({slot_of(events_[i].obj), static_cast<int64_t>(events_[i].res)});
      }
      at_least -= count;
    }
  }

 private:
  int slot_of(const iocb* block) const { return static_cast<int>(block - blocks_.data()); }

  io_context_t context_ = nullptr;
  std::vector<iocb> blocks_;  // by slot
  std::vector<io_event> events_;
  std::vector<iocb*> waiting_;
  std::vector<Outcome> refused_;
};

}  // namespace

std::unique_ptr<Backend> open_libaio(int depth) {
  auto backend = std::make_unique<LibaioBackend>(depth);
  backend->check();
  return backend;
}

}  // namespace strata::io
