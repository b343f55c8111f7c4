#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "core/cuda/failure.h"
#include "core/cuda/nccl/library.h"
#include "core/cuda/nccl/nccl_communicator.h"
#include "core/rank_group.h"

namespace strata::cuda {

// What to try when GPUs cannot reach each other.
constexpr std::string_view kTransportAdvice =
    "If every rank is alive, try NCCL_P2P_DISABLE=1, since some machines offer peer-to-peer transfers that "
    "do not "
    "work. NCCL_DEBUG=INFO shows more.";

// One NCCL communicator. In either mode each call has a deadline, and another thread can abort it.
// The GPU must be current on each calling thread. Every Error that is thrown here also fails the device.
class Connection {
 public:
  using Calls = std::function<ncclResult_t(const NcclLibrary& nccl, ncclComm_t comm)>;

  // Every member of the group calls this, and later the destructor.
  Connection(const Gpu& gpu, RankGroup& group, Failure& failure, NcclMode mode);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Makes the calls as one NCCL group, and returns once they are on their stream.
  void issue(std::string_view what, const Calls& calls);

  // The rest may be called from any thread.

  // Whether NCCL has finished with the last call. Throws any error that it has met since, or a
  // time-out if a blocking call has not returned.
  bool settled(std::string_view what);

  [[noreturn]] void time_out(std::string_view what);

  // Ends the communicator's kernels. The device must have failed first.
  void abort();

 private:
  using Clock = std::chrono::steady_clock;

  ncclUniqueId share_id(RankGroup& group);
  ncclResult_t within_deadline(std::string_view what, std::function<ncclResult_t()> call);
  bool is_overdue(Clock::time_point start) const;
  void check(ncclResult_t result, std::string_view what);
  void settle(std::string_view what);
  [[noreturn]] void fail(const std::string& message);

  const NcclLibrary nccl_;
  const Gpu gpu_;
  const RankGroup& group_;
  Failure& failure_;
  const bool blocks_;
  std::atomic<Clock::time_point> issued_ = Clock::now();  // the last call
  std::mutex mutex_;                        // NCCL allows one thread at a time in a communicator
  std::atomic<ncclComm_t> comm_ = nullptr;  // null once aborted
};

}  // namespace strata::cuda
