#include "core/cuda/nccl/connection.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include "core/cuda/cuda_stream.h"

namespace strata::cuda {
namespace {

// NCCL opens a peer's memory through the peer's GPU, and fails with "invalid device ordinal" if that is
// hidden.
std::string_view advice_for(ncclResult_t result) {
  int gpus = 0;
  if (result != ncclUnhandledCudaError || cudaGetDeviceCount(&gpus) != cudaSuccess || gpus != 1) return "";
  return "\nThis rank sees only one GPU. If its node has several, let each rank see them all: under Slurm, "
         "ask for --gpus-per-node, without --gpus-per-task or --gpu-bind.";
}

}  // namespace

Connection::Connection(const Gpu& gpu, RankGroup& group, Failure& failure, NcclMode mode)
    : nccl_(load_nccl()), gpu_(gpu), group_(group), failure_(failure), blocks_(mode == NcclMode::blocking) {
  const auto made = std::make_shared<ncclComm_t>();
  const ncclResult_t result =
      within_deadline("the start-up", [init_rank = nccl_.init_rank, made, id = share_id(group),
                                       size = group.size(), rank = group.rank(), blocks = blocks_] {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = blocks ? 1 : 0;
        return init_rank(made.get(), size, id, rank, &config);
      });
  comm_ = *made;
  try {
    check(result, "the start-up");
    settle("the start-up");
  } catch (const Error&) {
    abort();
    throw;
  }
}

// An orderly end waits for the other ranks, which after an error may never come.
Connection::~Connection() {
  if (failure_.happened() || std::uncaught_exceptions() > 0) {
    abort();
    return;
  }
  try {
    const auto finalize = [finalize = nccl_.finalize, comm = comm_.load()] { return finalize(comm); };
    check(within_deadline("the shutdown", finalize), "the shutdown");
    settle("the shutdown");
    nccl_.destroy(comm_);
  } catch (const Error&) {
    abort();
  }
}

ncclUniqueId Connection::share_id(RankGroup& group) {
  ncclUniqueId id{};
  if (group.rank() == 0) check(nccl_.get_unique_id(&id), "the start-up");
  const std::string bytes = group.from_first({id.internal, sizeof id.internal});
  STRATA_CHECK(bytes.size() == sizeof id.internal);
  std::memcpy(id.internal, bytes.data(), bytes.size());
  return id;
}

// A blocking call that waits for other ranks gets a thread that can be left behind.
ncclResult_t Connection::within_deadline(std::string_view what, std::function<ncclResult_t()> call) {
  if (!blocks_) return call();
  std::packaged_task<ncclResult_t()> task([gpu = gpu_, call = std::move(call)] {
    make_current(gpu);
    return call();
  });
  std::future<ncclResult_t> result = task.get_future();
  std::thread(std::move(task)).detach();
  const Clock::time_point start = Clock::now();
  while (result.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    if (is_overdue(start)) time_out(what);
  }
  return result.get();
}

bool Connection::is_overdue(Clock::time_point start) const {
  return std::chrono::duration<double>(Clock::now() - start).count() > group_.timeout_seconds();
}

void Connection::issue(std::string_view what, const Calls& calls) {
  {
    issued_ = Clock::now();
    const std::lock_guard lock(mutex_);
    failure_.throw_if_happened();
    check(nccl_.group_start(), what);
    const ncclResult_t result = calls(nccl_, comm_);
    const ncclResult_t end = nccl_.group_end();  // even after an error, or this thread stays in the group
    failure_.throw_if_happened();                // it may have been aborted meanwhile
    check(result, what);
    check(end, what);
  }
  if (!blocks_) settle(what);
}

bool Connection::settled(std::string_view what) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  failure_.throw_if_happened();
  if (!lock && blocks_ && is_overdue(issued_)) time_out("the launch of a collective");
  if (!lock) return false;
  ncclResult_t state = ncclSuccess;
  check(nccl_.get_async_error(comm_, &state), what);
  check(state, what);
  return state == ncclSuccess;
}

// A call normally settles in microseconds, and in seconds when it has to connect to new peers.
void Connection::settle(std::string_view what) {
  constexpr std::chrono::milliseconds kMoment{1};
  const Clock::time_point start = Clock::now();
  while (!settled(what)) {
    const Clock::duration waited = Clock::now() - start;
    if (is_overdue(start)) time_out(what);
    if (waited < kMoment) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kMoment));
    }
  }
}

void Connection::time_out(std::string_view what) {
  fail(fmt::format("Rank {} waited {:g} s for NCCL in {} among {}. {}", group_.job_ranks()[group_.rank()],
                   group_.timeout_seconds(), what, format_ranks(group_.job_ranks()), kTransportAdvice));
}

// NCCL ends the kernels at once, but may then wait for ever for a rank that is frozen. So the call gets a
// thread that can be left behind, and the error is still reported.
void Connection::abort() {
  constexpr double kPatienceSeconds = 10;
  std::unique_lock lock(mutex_, std::defer_lock);
  if (!blocks_) lock.lock();
  // A blocking call can be stuck behind the kernels that hang, and then only the abort ends it.
  for (int tries = 0; tries < 100 && !lock && !lock.try_lock(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  ncclComm_t comm = comm_.exchange(nullptr);
  lock = {};
  if (comm == nullptr) return;

  std::packaged_task<ncclResult_t(ncclComm_t)> call(nccl_.abort);
  const std::future<ncclResult_t> returned = call.get_future();
  std::thread(std::move(call), comm).detach();
  returned.wait_for(std::chrono::duration<double>(std::min(kPatienceSeconds, group_.timeout_seconds())));
}

void Connection::check(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = nccl_.get_last_error(nullptr);
  fail(fmt::format("NCCL failed on rank {} in {} among {}: {}{}{}{}", group_.job_ranks()[group_.rank()], what,
                   format_ranks(group_.job_ranks()), nccl_.get_error_string(result),
                   detail.empty() ? "." : ". ", detail, advice_for(result)));
}

void Connection::fail(const std::string& message) {
  failure_.set(message);
  throw Error("{}", message);
}

}  // namespace strata::cuda
