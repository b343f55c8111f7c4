#include "tests/checkpoint/thread_ranks.h"

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "core/error.h"

namespace strata {
namespace {

constexpr int kTimeoutSeconds = 60;

class Post {
 public:
  using Route = std::tuple<std::string, int, int>;  // the channel, the sender and the receiver

  void send(const Route& route, std::string_view message) {
    const std::lock_guard lock(mutex_);
    boxes_[route].messages.emplace_back(message);
    boxes_[route].filled.notify_one();
  }

  std::string receive(const Route& route) {
    std::unique_lock lock(mutex_);
    Box& box = boxes_[route];
    if (!box.filled.wait_for(lock, std::chrono::seconds(kTimeoutSeconds),
                             [&] { return !box.messages.empty(); }))
      throw Error("Rank {} waits in vain for rank {}.", std::get<2>(route), std::get<1>(route));
    std::string message = std::move(box.messages.front());
    box.messages.pop_front();
    return message;
  }

 private:
  struct Box {
    std::deque<std::string> messages;
    std::condition_variable filled;
  };
  std::mutex mutex_;
  std::map<Route, Box> boxes_;
};

class ThreadGroup final : public RankGroup {
 public:
  ThreadGroup(Post& post, std::string name, int rank, std::vector<int> ranks)
      : RankGroup(rank, std::move(ranks), kTimeoutSeconds), post_(post), name_(std::move(name)) {}

  std::unique_ptr<RankGroup> split(int colour, int key) override {
    STRATA_CHECK(colour == 0 && key == rank());
    return std::make_unique<ThreadGroup>(post_, fmt::format("{}.{}", name_, ++splits_), rank(), job_ranks());
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view /*purpose*/) override {
    move(name_ + " data", sends, receives);
  }

  void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                        double /*timeout_seconds*/) override {
    move(name_, sends, receives);
  }

 private:
  void move(const std::string& channel, std::span<const Send> sends, std::span<const Receive> receives) {
    for (const auto& [from, peer] : sends)
      post_.send({channel, rank(), peer}, {from.as<char>(), static_cast<size_t>(from.extent_bytes())});
    for (const auto& [to, peer] : receives) {
      const std::string message = post_.receive({channel, peer, rank()});
      STRATA_CHECK(std::ssize(message) == to.extent_bytes());
      if (!message.empty()) std::memcpy(to.data, message.data(), message.size());
    }
  }

  Post& post_;
  std::string name_;
  int splits_ = 0;
};

}  // namespace

void on_threads(int count, const std::function<void(RankGroup& ranks)>& work) {
  Post post;
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (const int rank : ranks) {
    threads.emplace_back([&, rank] {
      ThreadGroup group(post, "all", rank, ranks);
      try {
        work(group);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

}  // namespace strata
