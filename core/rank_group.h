#pragma once

// Some of a job's processes, and blocking messages between their hosts.

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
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

// Plain values, as the text that ranks exchange.
template <typename Value>
std::string to_message(const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename Value>
Value from_message(std::string_view text) {
  Value value;
  std::memcpy(static_cast<void*>(&value), text.data(), sizeof value);
  return value;
}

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

  // Every member makes the calls from here to `split` in the same order. They pass along a tree, so a member
  // moves a few messages of the result's size, however large the group is.

  // Joins the texts of two neighbouring runs of members.
  using Merge = std::function<std::string(std::string lower, std::string_view higher)>;

  std::string reduce(std::string text, const Merge& merge);  // only member 0 gets the result
  std::string all_reduce(std::string text, const Merge& merge);

  // The same for a plain value.
  template <typename Value, typename Combine>
  Value combine(const Value& own, const Combine& combine) {
    return from_message<Value>(
        all_reduce(to_message(own), [&](const std::string& lower, std::string_view higher) {
          return to_message<Value>(combine(from_message<Value>(lower), from_message<Value>(higher)));
        }));
  }
  template <typename Value>
  Value sum(const Value& own) {
    return combine(own, std::plus<Value>());
  }
  template <typename Value>
  Value max(const Value& own) {
    return combine(own,
                   [](const Value& lower, const Value& higher) { return lower < higher ? higher : lower; });
  }

  std::string first_given(std::string_view text);  // the first that is not empty, if any is
  std::string from_first(std::string_view text) { return first_given(rank_ == 0 ? text : ""); }
  void barrier() { first_given(""); }

  // Each member's text, in order of rank. Equal neighbours travel as one. Texts that differ from rank to rank
  // grow with the job, so reduce those instead.
  std::vector<std::string> all_gather(std::string_view text);
  std::vector<std::string> gather(std::string_view text);  // only for member 0

  // Members that give the same colour form a group, ordered by key and then by rank. A negative colour
  // joins none, and gets null.
  virtual std::unique_ptr<RankGroup> split(int colour, int key) = 0;

  // Some members, this one among them, as a group that costs nothing to make. It borrows this one's channels,
  // so its calls count as calls of this one, which must outlive it.
  std::unique_ptr<RankGroup> subset(std::vector<int> members);

  // Moves host memory, and returns when all of it is done, which may be only once the peers have received.
  // Both ends of a message give the same `purpose`, such as "an exchange". One thread may be in here while
  // another makes the calls above.
  virtual void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                        std::string_view purpose) = 0;

  // The same, on the channel of the collectives above, which are made of it.
  virtual void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                                double timeout_seconds) = 0;

 protected:
  RankGroup(int rank, std::vector<int> job_ranks, double timeout_seconds);

 private:
  void send_text(std::string text, std::span<const int> peers, double timeout_seconds);
  std::vector<std::string> receive_texts(std::span<const int> peers, double timeout_seconds);
  double longest_wait() const;

  int rank_;
  std::vector<int> job_ranks_;
  double timeout_seconds_;
};

// The group of a job that is one process.
std::unique_ptr<RankGroup> lone_rank(double timeout_seconds);

// "rank 3", or "ranks 0-5, 8".
std::string format_ranks(std::vector<int> ranks);

// As to_message and from_message, for any number of values.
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
