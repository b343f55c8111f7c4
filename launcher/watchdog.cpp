#include "launcher/watchdog.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <fstream>
#include <map>
#include <utility>

namespace strata::launcher {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Between two looks, less than this may be the watchdogs' own doing.
constexpr int64_t kLeastBytes = 64 << 10, kLeastBytesPerRank = 2 << 10, kLeastPageFaults = 64;

constexpr double kWorryingShare = 0.2;  // of the timeout

constexpr size_t kMostLines = 16;
constexpr Seconds kLastWords{3};

int64_t count_moved_bytes() {
  std::ifstream counters("/proc/self/io");
  int64_t sum = 0, count = 0;
  for (std::string name; counters >> name >> count;) {
    if (name == "rchar:" || name == "wchar:" || name == "read_bytes:" || name == "write_bytes:") sum += count;
  }
  return sum;
}

int64_t count_page_faults() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

}  // namespace

Watchdog::Watchdog(Vitals& vitals, Reporter& reporter, double timeout_seconds, std::function<void()> on_look)
    : vitals_(vitals),
      reporter_(reporter),
      timeout_seconds_(timeout_seconds),
      period_seconds_(std::clamp(timeout_seconds / 20, 0.02, 1.0)),
      on_look_(std::move(on_look)) {
  watch(nullptr, {"this process"});
  if (timeout_seconds <= 0) return;
  vitals.is_watched = true;
  thread_ = std::jthread([this](const std::stop_token& stop) { keep_watch(stop); });
}

Watchdog::~Watchdog() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  thread_.join();
  vitals_.is_watched = false;
}

void Watchdog::watch(World* world, std::vector<std::string> names) {
  const std::lock_guard lock(mutex_);
  world_ = world;
  rank_ = world != nullptr ? world->ranks().rank() : 0;
  names_ = std::move(names);
  peers_.assign(names_.size(), {{.doing = "in start-up"}});
  stalled_seconds_ = 0;
}

// A long gap between two looks means that this process was suspended, which is no fault of the others.
void Watchdog::keep_watch(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  for (Clock::time_point last = Clock::now();
       !stopped.wait_for(lock, stop, Seconds(period_seconds_), [&] { return stop.stop_requested(); });) {
    const Clock::time_point now = Clock::now();
    look(std::min(Seconds(now - std::exchange(last, now)).count(), 3 * period_seconds_));
  }
}

void Watchdog::look(double seconds) {
  const int64_t bytes = count_moved_bytes(), faults = count_page_faults();
  const bool moves =
      bytes - std::exchange(moved_bytes_, bytes) > kLeastBytes + kLeastBytesPerRank * std::ssize(peers_);
  const bool grows = faults - std::exchange(page_faults_, faults) > kLeastPageFaults;
  if (moves || grows || vitals_.is_excused) vitals_.advance();

  const TreeNode node(rank_, static_cast<int>(peers_.size()));
  listen(node, seconds);
  const Beat own = make_beat(node);
  stalled_seconds_ = own.progress == peers_[rank_].beat.progress ? stalled_seconds_ + seconds : 0;
  peers_[rank_] = {own};
  if (world_ != nullptr) send_beats(node);

  // The first rank knows more, so it speaks first if it can. NCCL's own deadline comes before either.
  if (rank_ == 0) {
    on_look_();
    if (longest_silence() > timeout_seconds_ || stalled_seconds_ > timeout_seconds_ + period_seconds_)
      end_job(describe_job(timeout_seconds_ / 2));
  } else if (const Peer& parent = peers_[node.parent];
             parent.silent_seconds > (node.parent == 0 ? 1 : 2) * timeout_seconds_ + 2 * period_seconds_) {
    end_job(
        {fmt::format("No progress for {:g} s (recovery.timeout): {} has stopped answering.\n  rank {}: "
                     "last {}\n  rank {}: {}",
                     timeout_seconds_, names_[node.parent], node.parent, parent.beat.doing, rank_, own.doing),
         node.parent});
  }
}

// Only a rank from which a beat is due can be silent.
void Watchdog::listen(const TreeNode& node, double seconds) {
  const bool hears_all = rank_ == 0 && peers_.front().beat.calls_roll;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const bool is_due = hears_all || rank == node.parent || std::ranges::count(node.children, rank) > 0;
    peers_[rank].silent_seconds = is_due ? peers_[rank].silent_seconds + seconds : 0;
  }
  if (world_ == nullptr) return;
  for (const Beat& beat : world_->receive_beats()) peers_.at(beat.rank) = {beat, beat.silent_seconds};
}

double Watchdog::longest_silence() const {
  return std::ranges::max(peers_, {}, &Peer::silent_seconds).silent_seconds;
}

Beat Watchdog::make_beat(const TreeNode& node) const {
  Beat own = {.rank = rank_,
              .waits_for_others = vitals_.waits_for_others(),
              .only_computes = vitals_.only_computes,
              .progress = vitals_.progress()};
  vitals_.describe().copy(own.doing, sizeof own.doing - 1);
  for (const int child : node.children) own.progress += peers_[child].beat.progress;
  const double worrying = kWorryingShare * timeout_seconds_;
  own.calls_roll = rank_ == 0
                       ? std::max(longest_silence(), stalled_seconds_) > worrying
                       : peers_[node.parent].beat.calls_roll || peers_[node.parent].silent_seconds > worrying;
  return own;
}

void Watchdog::send_beats(const TreeNode& node) {
  const Beat& own = peers_[rank_].beat;
  for (const int child : node.children) world_->send_beat(own, child);
  if (rank_ == 0) return;
  world_->send_beat(own, node.parent);
  if (own.calls_roll && node.parent != 0) world_->send_beat(own, 0);
  for (const int child : node.children) {
    Beat last = peers_[child].beat;
    last.rank = child;
    last.silent_seconds = peers_[child].silent_seconds;
    if (last.silent_seconds > kWorryingShare * timeout_seconds_) world_->send_beat(last, 0);
  }
}

// The ranks at fault are the silent ones, or else those that wait for no other.
Failure Watchdog::describe_job(double least_silence) const {
  std::vector<int> silent, stuck;
  std::map<std::string, std::vector<int>> doings;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    const bool is_silent = peer.silent_seconds > least_silence;
    if (is_silent) silent.push_back(rank);
    if (!peer.beat.waits_for_others) stuck.push_back(rank);
    doings[fmt::format("{}{}", is_silent ? "last " : "", peer.beat.doing)].push_back(rank);
  }
  const std::vector<int>& faulty = silent.empty() ? stuck : silent;
  Failure failure = {.cause = fmt::format("No progress for {:g} s (recovery.timeout): ", timeout_seconds_)};
  if (faulty.empty() || (silent.empty() && stuck.size() == peers_.size() && peers_.size() > 1)) {
    failure.cause += "all ranks answer, but none gets on. Look at the links between them.";
  } else {
    failure.rank = faulty.front();
    failure.cause += fmt::format(
        "{} {}{}.", names_[faulty.front()], silent.empty() ? "is stuck" : "has stopped answering",
        faulty.size() > 1 ? ", along with " + format_ranks({faulty.begin() + 1, faulty.end()}) : "");
  }
  std::map<std::vector<int>, std::string> lines;
  for (const auto& [doing, ranks] : doings) lines[ranks] = doing;
  size_t shown = 0;
  for (const auto& [ranks, doing] : lines) {
    if (++shown <= kMostLines || std::ranges::count(ranks, failure.rank) > 0)
      failure.cause += fmt::format("\n  {}: {}", format_ranks(ranks), doing);
  }
  // One that answers, but is stuck where it may need a disk, may be waiting for one that all hosts share.
  if (failure.rank >= 0 && silent.empty() && !peers_[failure.rank].beat.only_computes) failure.rank = -1;
  return failure;
}

// Whatever has stopped the job may stop each of these calls too.
void Watchdog::end_job(const Failure& failure) {
  std::thread([] {
    std::this_thread::sleep_for(kLastWords);
    std::_Exit(1);
  }).detach();
  reporter_.failure(failure.cause);
  vitals_.fail(failure);
  if (world_ != nullptr) world_->abort(1);
  std::_Exit(1);
}

}  // namespace strata::launcher
