#pragma once

// Some of a job's processes, and blocking messages between their hosts.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace strata {

// Contiguous. Messages between two ranks keep their order, and both ends agree on dtype and size.
struct Send {
  ConstTensor from;
  int peer = 0;
};
struct Receive {
  Tensor to;
  int peer = 0;
};

// A call that sees no progress for timeout_seconds throws an Error that names the ranks it waited for. After
// any Error the group is unusable, and the job must end.
class RankGroup {
 public:
  virtual ~RankGroup() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(job_ranks_.size()); }
  double timeout_seconds() const { return timeout_seconds_; }

  // The rank in the whole job of each member. Messages name these.
  const std::vector<int>& job_ranks() const { return job_ranks_; }

  // Each member's text, in order of rank. Every member calls this, `barrier` and `split` in the same order.
  virtual std::vector<std::string> all_gather(std::string_view text) = 0;
  void barrier() { all_gather(""); }

  // Likewise, but only member 0 gets the texts, and they may be long. Not while another thread is in
  // `transfer`.
  std::vector<std::string> gather(std::string_view text);

  // Members that give the same colour form a group, ordered by key and then by rank. A negative colour
  // joins none, and gets null.
  virtual std::unique_ptr<RankGroup> split(int colour, int key) = 0;

  // Moves host memory, and returns when all of it is done, which may be only once the peers have received.
  // Both ends of a message give the same `purpose`, such as "an exchange". One thread may be in here while
  // another makes the calls above.
  virtual void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                        std::string_view purpose) = 0;

 protected:
  RankGroup(int rank, std::vector<int> job_ranks, double timeout_seconds);

 private:
  int rank_;
  std::vector<int> job_ranks_;
  double timeout_seconds_;
};

// The group of a job that is one process.
std::unique_ptr<RankGroup> lone_rank(double timeout_seconds);

// "rank 3", or "ranks 0-5, 8".
std::string format_ranks(std::vector<int> ranks);

// Plain values, as the text that ranks exchange.
template <typename Value>
std::string pack(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

template <typename Value>
std::vector<Value> unpack(std::string_view bytes) {
  std::vector<Value> values(bytes.size() / sizeof(Value));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(Value));
  return values;
}

}  // namespace strata
