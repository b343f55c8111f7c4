#include "core/cuda/nccl/connection.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <future>
#include <thread>
#include <utility>

namespace strata::cuda {

Connection::Connection(RankGroup& group, Failure& failure)
    : nccl_(load_nccl()), group_(group), failure_(failure) {
  const ncclUniqueId id = share_id(group);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    check(nccl_.init_rank(&comm_, group.size(), id, group.rank(), &config), "the start-up");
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
    check(nccl_.finalize(comm_), "the shutdown");
    settle("the shutdown");
    nccl_.destroy(comm_);
  } catch (const Error&) {
    abort();
  }
}

ncclUniqueId Connection::share_id(RankGroup& group) {
  ncclUniqueId id{};
  if (group.rank() == 0) check(nccl_.get_unique_id(&id), "the start-up");
  const std::string bytes = group.all_gather({id.internal, group.rank() == 0 ? sizeof id.internal : 0})[0];
  STRATA_CHECK(bytes.size() == sizeof id.internal);
  std::memcpy(id.internal, bytes.data(), bytes.size());
  return id;
}

void Connection::issue(std::string_view what, const Calls& calls) {
  {
    const std::lock_guard lock(mutex_);
    failure_.throw_if_happened();
    check(nccl_.group_start(), what);
    const ncclResult_t result = calls(nccl_, comm_);
    const ncclResult_t end = nccl_.group_end();  // even after an error, or this thread stays in the group
    check(result, what);
    check(end, what);
  }
  settle(what);
}

bool Connection::settled(std::string_view what) {
  const std::lock_guard lock(mutex_);
  failure_.throw_if_happened();
  ncclResult_t state = ncclSuccess;
  check(nccl_.get_async_error(comm_, &state), what);
  check(state, what);
  return state == ncclSuccess;
}

// A call normally settles in microseconds, and in seconds when it has to connect to new peers.
void Connection::settle(std::string_view what) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kMoment{1};
  const Clock::time_point start = Clock::now();
  while (!settled(what)) {
    const Clock::duration waited = Clock::now() - start;
    if (std::chrono::duration<double>(waited).count() > group_.timeout_seconds()) time_out(what);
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
  std::unique_lock lock(mutex_);
  ncclComm_t comm = std::exchange(comm_, nullptr);
  lock.unlock();
  if (comm == nullptr) return;

  std::packaged_task<ncclResult_t(ncclComm_t)> call(nccl_.abort);
  const std::future<ncclResult_t> returned = call.get_future();
  std::thread(std::move(call), comm).detach();
  returned.wait_for(std::chrono::duration<double>(std::min(kPatienceSeconds, group_.timeout_seconds())));
}

void Connection::check(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = nccl_.get_last_error(nullptr);
  fail(fmt::format("NCCL failed on rank {} in {} among {}: {}{}{}", group_.job_ranks()[group_.rank()], what,
                   format_ranks(group_.job_ranks()), nccl_.get_error_string(result),
                   detail.empty() ? "." : ". ", detail));
}

void Connection::fail(const std::string& message) {
  failure_.set(message);
  throw Error("{}", message);
}

}  // namespace strata::cuda
