#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/rank_group.h"

namespace strata {

// Of f32, bf16, f64 or i32. Every rank gets the same bits. A sum of bf16 is taken in fp32 on the CPU, but
// NCCL rounds at each step: reduce gradients in fp32. The maximum of a NaN is unspecified.
enum class Reduction : uint8_t { sum, max };

// One call of a Communicator, checked, as its back end receives it.
struct Collective {
  enum class Kind : uint8_t { all_reduce, all_gather, reduce_scatter, exchange };

  Kind kind = Kind::exchange;
  Reduction reduction = Reduction::sum;
  ConstTensor input;  // a vector, as is the output; all_reduce works in place
  Tensor output;
  std::vector<int64_t> offsets;  // all_gather and reduce_scatter: rank r has [offsets[r], offsets[r + 1])
  std::vector<Send> sends;       // none is empty
  std::vector<Receive> receives;

  // The same on every rank: "an all-gather of 4096 bf16 values".
  std::string describe() const;
};

// Collectives among a group of ranks, in stream order. Tensors are contiguous and lie in the device tier.
//
// A call returns once it is queued: keep its tensors and the communicator alive until `stream` has passed
// that point. One thread makes all calls, and all ranks make them in the same order, across communicators
// too. Calls of one communicator must not run at once: use one stream, or order its streams with events.
//
// A call that fails, or is stuck for the group's timeout, fails the device, so the next `synchronize` throws.
class Communicator {
 public:
  virtual ~Communicator() = default;

  int rank() const { return group_->rank(); }
  int size() const { return group_->size(); }

  void all_reduce(Tensor x, Reduction reduction, Stream& stream);

  // `full` is the ranks' shards, one after another. `shares` gives their sizes in elements, which may be 0;
  // without it they are equal. `shard` lies outside `full`, or is this rank's part of it.
  void all_gather(ConstTensor shard, Tensor full, Stream& stream, std::span<const int64_t> shares = {});

  // `shard` receives its part of the sum of every rank's `full`. Shares and overlap are as in all_gather.
  void reduce_scatter(ConstTensor full, Tensor shard, Stream& stream, std::span<const int64_t> shares = {});

  // Only the peers take part. A send holds up its stream until it is received, but the messages of one call
  // advance together, so transfers in opposite directions belong in one call.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, Stream& stream);

 protected:
  explicit Communicator(std::unique_ptr<RankGroup> group) : group_(std::move(group)) {}

  RankGroup& group() const { return *group_; }
  virtual void launch(const Collective& collective, Stream& stream) = 0;

 private:
  std::vector<int64_t> offsets_of(ConstTensor shard, ConstTensor full, std::span<const int64_t> shares) const;

  std::unique_ptr<RankGroup> group_;
};

// Every member calls this, each with its own device. One rank alone only copies, and loads no library for it.
std::unique_ptr<Communicator> open_communicator(Device& device, std::unique_ptr<RankGroup> group,
                                                bool makes_many_calls = false);

}  // namespace strata
