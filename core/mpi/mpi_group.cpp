#include "core/mpi/mpi_group.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <optional>
#include <thread>

#include "core/error.h"
#include "core/random.h"

namespace strata::mpi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kTags = 32768;  // as many as every MPI has

// MPI moves bytes only while it is called, so a wait stays awake for about as long as one piece takes. After
// that it sleeps for a small part of the time it has waited.
constexpr std::chrono::microseconds kAwake{1000};
constexpr std::chrono::microseconds kLongestSleep{1000};

// A longer gap between two looks means that this process was stopped, which is no fault of its peers.
constexpr std::chrono::seconds kFrozen{1};

// A wait is worth telling the watchdog of from this long.
constexpr std::chrono::milliseconds kNotable{100};

void rest(Clock::duration idle) {
  if (idle < kAwake) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<Clock::duration>(idle / 32, kLongestSleep));
}

int rank_in(MPI_Comm comm) {
  int rank = 0;
  check(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  return rank;
}

std::vector<int> job_ranks_of(MPI_Comm comm) {
  int size = 0;
  check(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  std::vector<int> members(size), ranks(size);
  std::iota(members.begin(), members.end(), 0);
  MPI_Group own = MPI_GROUP_NULL, job = MPI_GROUP_NULL;
  check(MPI_Comm_group(comm, &own), "MPI_Comm_group");
  check(MPI_Comm_group(MPI_COMM_WORLD, &job), "MPI_Comm_group");
  check(MPI_Group_translate_ranks(own, size, members.data(), job, ranks.data()), "MPI_Group_translate_ranks");
  MPI_Group_free(&own);
  MPI_Group_free(&job);
  return ranks;
}

// The messages of one call, in flight together. Each carries a digest of its purpose, dtype and size as its
// tag, so ranks that are in different calls find out at once. Sends are never buffered, so a program that
// would deadlock on GPUs does here too.
class Messages {
 public:
  Messages(Session& session, MPI_Comm comm, const std::vector<int>& job_ranks, std::string_view purpose)
      : session_(session), comm_(comm), job_ranks_(job_ranks), purpose_(purpose) {}

  void post(const Send& send) {
    const std::lock_guard lock(session_.calls);
    const int tag = tag_of(send.from);
    const int64_t bytes = send.from.extent_bytes();
    for (int64_t done = 0; done < bytes; done += session_.options.piece_bytes) {
      const auto count = static_cast<int>(std::min(session_.options.piece_bytes, bytes - done));
      pieces_.push_back({send.peer, tag, false});
      check(MPI_Issend(send.from.data + done, count, MPI_BYTE, send.peer, tag, comm_,
                       &requests_.emplace_back()),
            "MPI_Issend");
    }
  }

  void post(const Receive& receive) {
    const std::lock_guard lock(session_.calls);
    const int tag = tag_of(receive.to);
    const int64_t bytes = receive.to.extent_bytes();
    for (int64_t done = 0; done < bytes; done += session_.options.piece_bytes) {
      const auto count = static_cast<int>(std::min(session_.options.piece_bytes, bytes - done));
      pieces_.push_back({receive.peer, tag, true});
      check(MPI_Irecv(receive.to.data + done, count, MPI_BYTE, receive.peer, MPI_ANY_TAG, comm_,
                      &requests_.emplace_back()),
            "MPI_Irecv");
    }
  }

  // Keeps MPI advancing, and sleeps when nothing happens. Throws if nothing does for `timeout_seconds`,
  // unless a watchdog is on.
  void wait(double timeout_seconds) {
    finished_.resize(requests_.size());
    statuses_.resize(requests_.size());
    Vitals& vitals = *session_.options.vitals;
    std::optional<Vitals::Wait> noted;
    try {
      Clock::time_point last_progress = Clock::now(), last_look = last_progress;
      for (int64_t left = std::ssize(requests_); left > 0;) {
        if (const int count = collect(); count > 0) {
          left -= count;
          last_progress = Clock::now();
          noted.reset();
          vitals.advance();
          continue;
        }
        const Clock::time_point now = Clock::now();
        if (const Clock::duration gap = now - std::max(last_look, last_progress); gap > kFrozen)
          last_progress += gap;
        last_look = now;
        const Clock::duration idle = now - last_progress;
        if (idle > kNotable && !noted) noted.emplace(vitals, describe_wait());
        if (std::chrono::duration<double>(idle).count() > timeout_seconds && !vitals.is_watched)
          time_out(timeout_seconds);
        rest(idle);
      }
    } catch (const Error&) {
      abandon();
      throw;
    }
  }

 private:
  struct Piece {
    int peer = 0;
    int tag = 0;
    bool incoming = false;
  };

  int tag_of(ConstTensor message) const {
    return static_cast<int>(
        random_bits(random_key(message.elements(), purpose_), static_cast<int>(message.dtype)) % kTags);
  }

  // Returns how many more pieces have finished.
  int collect() {
    const std::lock_guard lock(session_.calls);
    int count = 0;
    const int result = MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                    finished_.data(), statuses_.data());
    if (result != MPI_ERR_IN_STATUS) check(result, "MPI_Testsome");
    for (int i = 0; i < count; ++i) {
      const Piece& piece = pieces_[finished_[i]];
      const int error = result == MPI_ERR_IN_STATUS ? statuses_[i].MPI_ERROR : MPI_SUCCESS;
      if (error != MPI_ERR_TRUNCATE) check(error, "a transfer");
      if (error == MPI_ERR_TRUNCATE || (piece.incoming && statuses_[i].MPI_TAG != piece.tag)) {
        throw Error("The ranks are out of step: rank {} is in {}, but rank {} sent it something else.",
                    rank_in(MPI_COMM_WORLD), purpose_, job_ranks_[piece.peer]);
      }
    }
    return count;
  }

  std::string describe_wait() const {
    std::vector<int> absent;
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] != MPI_REQUEST_NULL) absent.push_back(job_ranks_[pieces_[i].peer]);
    }
    return fmt::format("{} in {}", format_ranks(absent), purpose_);
  }

  [[noreturn]] void time_out(double timeout_seconds) const {
    throw Error(
        "Rank {} waited {:g} s for {}. Look there, or where that rank is waiting in turn, for a host "
        "that is down, frozen or out of memory; if it is only slow, raise the timeout.",
        rank_in(MPI_COMM_WORLD), timeout_seconds, describe_wait());
  }

  // A late message must not land in memory that has been freed. Sends cannot be taken back.
  void abandon() {
    const std::lock_guard lock(session_.calls);
    session_.failed = true;
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL) continue;
      if (pieces_[i].incoming) MPI_Cancel(&requests_[i]);
      MPI_Request_free(&requests_[i]);
    }
  }

  Session& session_;
  MPI_Comm comm_;
  const std::vector<int>& job_ranks_;
  std::string_view purpose_;
  std::vector<MPI_Request> requests_;
  std::vector<Piece> pieces_;
  std::vector<int> finished_;
  std::vector<MPI_Status> statuses_;
};

class MpiGroup final : public RankGroup {
 public:
  // Takes over `comm`.
  MpiGroup(Session& session, MPI_Comm comm)
      : RankGroup(rank_in(comm), job_ranks_of(comm), session.options.timeout_seconds),
        session_(session),
        control_(comm) {
    check(MPI_Comm_dup(comm, &data_), "MPI_Comm_dup");
    MPI_Comm_set_name(control_, "control");  // for profilers
    MPI_Comm_set_name(data_, "data");
  }

  ~MpiGroup() override {
    if (session_.failed) return;
    MPI_Comm_free(&data_);
    MPI_Comm_free(&control_);
  }

  std::unique_ptr<RankGroup> split(int colour, int key) override {
    barrier();  // which has a deadline, as MPI's own call has not
    MPI_Comm part = MPI_COMM_NULL;
    check(MPI_Comm_split(control_, colour < 0 ? MPI_UNDEFINED : colour, key, &part), "MPI_Comm_split");
    return part == MPI_COMM_NULL ? nullptr : std::make_unique<MpiGroup>(session_, part);
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view purpose) override {
    move(data_, sends, receives, purpose, timeout_seconds());
  }

  void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                        double timeout_seconds) override {
    move(control_, sends, receives, "a meeting of all ranks", timeout_seconds);
  }

 private:
  void move(MPI_Comm comm, std::span<const Send> sends, std::span<const Receive> receives,
            std::string_view purpose, double timeout_seconds) {
    Messages messages(session_, comm, job_ranks(), purpose);
    for (const Receive& receive : receives) messages.post(receive);
    for (const Send& send : sends) messages.post(send);
    messages.wait(timeout_seconds);
  }

  Session& session_;
  MPI_Comm control_;
  MPI_Comm data_ = MPI_COMM_NULL;  // for `transfer`, which another thread may be in
};

}  // namespace

void check(int status, const char* what) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(status, text, &length);
  throw Error("MPI failed in {}: {}.", what, std::string_view(text, length));
}

std::unique_ptr<RankGroup> whole_job(Session& session) {
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &comm), "MPI_Comm_dup");
  return std::make_unique<MpiGroup>(session, comm);
}

}  // namespace strata::mpi
