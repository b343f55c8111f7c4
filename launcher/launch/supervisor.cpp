#include "launcher/launch/supervisor.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <iostream>
#include <thread>
#include <utility>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "engine/folder/events.h"
#include "engine/folder/remembered.h"
#include "engine/recovery/replan_rule.h"
#include "job/keys.h"
#include "job/paths.h"
#include "launcher/job_file.h"
#include "launcher/launch/child.h"
#include "launcher/launch/host_probes.h"
#include "launcher/launch/mpirun.h"
#include "launcher/launch/shared_storage.h"
#include "launcher/launch/signs.h"
#include "launcher/on_ranks.h"
#include "launcher/stop_signals.h"

namespace strata::launcher::launch {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostHostfileBytes = 1 << 20;
constexpr size_t kKeptErrorBytes = 1 << 16;
constexpr int kStrikes = 2;  // failures in a row for which a host is dropped

// In seconds.
constexpr double kProbe = 20;  // for a host to answer
constexpr double kRest = 600;  // before a host is tried again that answered, but on which the job failed
constexpr double kRepeatSignal = 5;  // mpirun drops one that comes before its ranks
constexpr double kWindUp = 5;  // for mpirun to exit after a failure; it waits for ever for a cut-off host
constexpr double kSteady = 60, kLongestPause = 60;  // after a run this long, the next restart has no pause

// How one run of mpirun ended.
struct Attempt {
  int status = kFailed;
  bool has_trained = false;
  std::optional<engine::FolderFault> folder_fault;  // that a rank has told of
  bool is_locked_out = false;                       // by an earlier start's rank, on a host that is cut off
  bool is_killed_running = false;                   // before any stop
  bool makes_room = false;                          // it was told to stop only so that hosts can return
  Failure failure;
  int64_t step = 0;  // in which it failed; 0: in start-up
  double seconds = 0;
};

const engine::RunEvent* find(const std::vector<engine::RunEvent>& events, std::string_view kind) {
  const auto found = std::ranges::find(events, kind, &engine::RunEvent::kind);
  return found != events.end() ? &*found : nullptr;
}

bool is_verdict(int status) {
  return status == kFinished || status == kStopped || status == kBadInput;
}

class Supervisor {
 public:
  Supervisor(const Request& request, const std::string& job_path, std::vector<std::string> overrides,
             Reporter& reporter)
      : request_(request),
        reporter_(reporter),
        job_path_(job::absolute_path(job_path)),
        overrides_(std::move(overrides)),
        job_(engine::with_remembered_settings(read_job(job_path, overrides_))),
        events_(job_.output),
        hosts_(request.hostfile.empty() ? std::vector<Host>{{"", request.ranks}}
                                        : parse_hosts(read_file(request.hostfile, kMostHostfileBytes),
                                                      request.hostfile, request.ranks),
               request.ranks) {
    validate(job_, job::JobUse::train);
    signal_.is_heard = true;
  }

  int run() {
    int64_t quick_failures = 0;
    drop_unreachable();
    for (int64_t restarts = 0; !is_asked_to_stop();) {
      const std::vector<std::string> returned = job_.may_replan() ? take_back() : std::vector<std::string>();
      const std::vector<Host> used = fill_hosts(hosts_.kept(), request_.ranks);
      const Attempt attempt = run_once(used);
      if (attempt.status == kStopped && attempt.makes_room) continue;
      // The job ran without them, so it must not end because of them.
      if (!returned.empty() && !attempt.has_trained && attempt.status != kFinished &&
          attempt.status != kStopped && !attempt.is_locked_out && !is_asked_to_stop()) {
        for (const std::string& name : returned) drop(name, "has not let the job start", kRest);
        continue;
      }
      if (is_verdict(attempt.status)) return attempt.status;
      if (is_asked_to_stop() && !attempt.has_trained) break;
      if (is_asked_to_stop())
        throw Error("The job is not restarted, since it was asked to stop. {}", attempt.failure.cause);
      if (!has_trained_) check_mpirun(kProbe);
      if (attempt.failure.would_repeat)
        throw Error("The job is not restarted, since it would fail in the same way.");
      if (restarts == request_.max_restarts)
        throw Error("The job is not restarted, after {} (--max-restarts).", count_of(restarts, "restart"));

      if (!attempt.is_locked_out) learn_from(attempt, used);
      quick_failures = attempt.seconds < kSteady ? quick_failures + 1 : 1;
      pause_before(++restarts, attempt, std::min(std::exp2(quick_failures - 1) - 1, kLongestPause));
    }
    reporter_.fact("stopped", "between two starts; run the same command to go on");
    return kStopped;
  }

 private:
  bool is_asked_to_stop() const {
    return signal_.number != 0 || has_seen_stop_file_ ||
           (has_trained_ && job_.train.time_limit > 0 && unix_seconds() > began_ + job_.train.time_limit);
  }

  double probe_seconds() const {
    return job_.recovery.timeout > 0 ? std::min(job_.recovery.timeout, kProbe) : kProbe;
  }

  std::vector<std::string> program(const std::vector<Host>& used) const {
    std::vector<std::string> words = {fs::read_symlink("/proc/self/exe"), "train", job_path_};
    words.insert(words.end(), overrides_.begin(), overrides_.end());
    if (has_trained_ && job_.checkpoint.resume.never) words.emplace_back("checkpoint.resume=auto");
    if (count_slots(used) == request_.ranks) return words;
    for (const job::JobKey& key : job::job_keys()) {
      if (key.name.starts_with("parallel.") || key.name == "train.micro_batch")
        words.push_back(fmt::format("{}=auto", key.name));
    }
    return words;
  }

  // From the first start after so many events on; none if the job has not begun to train.
  std::vector<engine::RunEvent> events_since_start(size_t earlier) const {
    std::vector<engine::RunEvent> events = events_.read();
    const auto first = events.begin() + static_cast<ptrdiff_t>(std::min(earlier, events.size()));
    events.erase(events.begin(), std::ranges::find(first, events.end(), "start", &engine::RunEvent::kind));
    return events;
  }

  // Passes its standard error on, and gives the end of that. The ranks' signs are taken out.
  std::string attend(Child& mpirun, const Orphans& orphans, size_t earlier_events, Attempt& attempt) {
    // A host that has just booted may not have the job's folders yet.
    HostProbes probes(hosts_, {"test", "-r", job_path_, "-a", "-d", job::absolute_path(job_.output)},
                      probe_seconds());
    std::string errors;
    double signalled = 0, looked = 0, failed = 0, silence = 0, before = unix_seconds();
    for (bool has_ended = false, has_ranks = false, is_killed = false;;) {
      std::string text = mpirun.read();
      if (has_ended && text.empty()) return errors;
      const double now = unix_seconds();
      silence += std::min(now - std::exchange(before, now), 1.0);  // this process may have been suspended
      if (std::erase(text, kFolderBusy) > 0) attempt.folder_fault = engine::FolderFault::busy;
      if (std::erase(text, kFolderLost) > 0) attempt.folder_fault = engine::FolderFault::lost;
      if (std::erase(text, kHeartbeat) > 0) {
        silence = 0;
        if (!std::exchange(has_ranks, true)) signalled = 0;
      }
      if (const double timeout = job_.recovery.timeout;
          timeout > 0 && silence > timeout + kWindUp && failed == 0) {
        text += fmt::format(
            "error: No progress for {:g} s (recovery.timeout): the job has stopped answering.\n", timeout);
        failed = now - kWindUp;
      }
      std::cerr << text << std::flush;
      errors += text;
      errors.erase(0, errors.size() - std::min(errors.size(), kKeptErrorBytes));
      has_ended = mpirun.status().has_value();

      // The job removes that file at any stop.
      if (attempt.makes_room && path_exists(job_.output / engine::kStopFile)) has_seen_stop_file_ = true;
      if ((is_asked_to_stop() || attempt.makes_room) && now > signalled + kRepeatSignal) {
        mpirun.signal(SIGUSR1);
        signalled = now;
      }
      if (failed == 0 && now > looked + 1) {
        looked = now;
        const std::vector<engine::RunEvent> events = events_since_start(earlier_events);
        if (find(events, "failure") != nullptr) failed = now;
        probes.poll(now);
        orphans.reap();
        if (!hosts_.is_short()) take_back();
        if (failed == 0 && !events.empty() && repays_return(events.front())) attempt.makes_room = true;
      }
      if (failed > 0 && now >= failed + kWindUp && !std::exchange(is_killed, true)) {
        attempt.is_killed_running = find(events_since_start(earlier_events), "stop") == nullptr;
        mpirun.signal(SIGKILL);
      }
    }
  }

  Attempt run_once(const std::vector<Host>& used) {
    const size_t earlier_events = events_.read().size();
    const double started = unix_seconds();
    Attempt attempt;
    std::string errors;
    {
      const Orphans orphans;
      Child mpirun(mpirun_command(used, program(used)));
      errors = attend(mpirun, orphans, earlier_events, attempt);
      attempt.status = mpirun.status().value_or(kFailed);
    }
    attempt.seconds = unix_seconds() - started;
    if (attempt.status == Child::kCannotStart && errors.empty())
      throw InputError(
          "mpirun is not in PATH. Install Open MPI, which on Debian is the package openmpi-bin.");

    // Whatever is in the folder now is another job's.
    if (attempt.status != kFinished && attempt.folder_fault == engine::FolderFault::lost)
      throw Error("The job is not restarted, since its run folder is gone.");

    const std::vector<engine::RunEvent> events = events_since_start(earlier_events);
    attempt.has_trained = !events.empty();
    has_trained_ = has_trained_ || attempt.has_trained;
    // The job may have ended well, and only then been killed. But the death of mpirun also wakes suspended
    // ranks with SIGHUP, which is no request to stop.
    if (find(events, "finish") != nullptr) attempt.status = kFinished;
    if (find(events, "stop") != nullptr && (!attempt.is_killed_running || is_asked_to_stop()))
      attempt.status = kStopped;
    if (const engine::RunEvent* stop = find(events, "stop");
        stop != nullptr && !stop->text("cause").starts_with("SIGUSR1"))
      attempt.makes_room = false;
    attempt.is_locked_out =
        attempt.status == kBadInput && has_trained_ && attempt.folder_fault == engine::FolderFault::busy;
    if (attempt.is_locked_out) attempt.status = kFailed;
    if (is_verdict(attempt.status)) return attempt;

    attempt.step = attempt.has_trained ? events_.last_step() + 1 : 0;
    if (const engine::RunEvent* own = find(events, "failure")) {
      attempt.failure = {own->text("cause"), static_cast<int>(own->number("rank", -1)),
                         own->number("would_repeat") != 0};
    } else {
      attempt.failure = read_failure(errors, attempt.status);
      if (attempt.is_locked_out) attempt.failure.rank = -1;  // the first rank only met the lock
      if (attempt.has_trained || (has_trained_ && !is_asked_to_stop())) events_.add_failure(attempt.failure);
    }
    return attempt;
  }

  // Drops the hosts that are at fault. Throws if there is none, and the failure is a repeat.
  void learn_from(const Attempt& attempt, const std::vector<Host>& used) {
    const size_t hosts_before = hosts_.kept().size();
    const bool is_of_storage = concerns_shared_storage(attempt.failure.cause, job_,
                                                       engine::Environment::from_process().cache_folder);
    blame(used, is_of_storage ? -1 : attempt.failure.rank);
    drop_unreachable();
    if (hosts_.kept().size() == hosts_before && attempt.step == failed_step_) {
      throw Error("The job is not restarted, since it has failed twice in a row in {}.",
                  attempt.step == 0 ? "start-up" : fmt::format("step {}", attempt.step));
    }
    failed_step_ = hosts_.kept().size() == hosts_before ? attempt.step : -1;
  }

  void blame(const std::vector<Host>& used, int64_t rank) {
    std::string name;
    for (auto host = used.begin(); host != used.end() && rank >= 0; rank -= (host++)->slots)
      name = host->name;
    strikes_ = !name.empty() && name == blamed_ ? strikes_ + 1 : 1;
    blamed_ = name;
    if (strikes_ >= kStrikes && hosts_.kept().size() > 1)
      drop(name, fmt::format("has failed {} times in a row", strikes_), kRest);
  }

  void drop_unreachable() {
    if (request_.hostfile.empty()) return;
    const std::vector<std::string> names = find_unreachable(hosts_.kept(), probe_seconds());
    if (names.size() == hosts_.kept().size()) {
      if (!has_trained_) check_mpirun(kProbe);
      throw Error("mpirun reaches no host of {}. Try: mpirun --host {} hostname", request_.hostfile,
                  names.front());
    }
    for (const std::string& name : names) drop(name, "cannot be reached", probe_seconds());
  }

  void drop(const std::string& name, const std::string& reason, double rest_seconds) {
    const bool is_spare =
        std::ranges::count(fill_hosts(hosts_.kept(), request_.ranks), name, &Host::name) == 0;
    hosts_.drop(name, unix_seconds(), rest_seconds);
    const int64_t ranks = hosts_.ranks();
    std::string outcome = is_spare ? "It was a spare." : "A spare takes its place.";
    if (ranks < request_.ranks)
      outcome = fmt::format("The job is planned again for {}.", count_of(ranks, "rank"));
    const std::string text = fmt::format("{} {}, and is dropped. {}", name, reason, outcome);
    reporter_.notice(text);
    if (has_trained_) events_.add("drop", {{"host", name}, {"ranks", ranks}, {"cause", text}});
  }

  // Whether the hosts that answer again are worth a stop of the job that began with this event. It is taken
  // to be as fast as it has ranks.
  bool repays_return(const engine::RunEvent& start) const {
    const double gain =
        1 - static_cast<double>(hosts_.ranks()) / static_cast<double>(hosts_.ranks_with_answering());
    if (gain == 0 || !job_.may_replan()) return false;
    const double steps = start.number("total_steps") - static_cast<double>(events_.last_step());
    return engine::repays_restart(gain, steps * events_.usual_step_seconds(),
                                  engine::restart_seconds_for(start.number("start_up_seconds")));
  }

  // Gives their names.
  std::vector<std::string> take_back() {
    const bool was_short = hosts_.is_short();
    std::vector<std::string> names = hosts_.take_back_answering();
    for (const std::string& name : names) {
      const std::string text = fmt::format(
          "{} answers again, and is taken back{}.", name,
          was_short ? fmt::format(". The job is planned again for {}, which changes the order of sums",
                                  count_of(hosts_.ranks(), "rank"))
                    : " as a spare");
      reporter_.notice(text);
      if (has_trained_) events_.add("return", {{"host", name}, {"ranks", hosts_.ranks()}, {"cause", text}});
      if (name == blamed_) strikes_ = 0;
    }
    return names;
  }

  void pause_before(int64_t restart, const Attempt& attempt, double seconds) {
    const std::string& cause = attempt.failure.cause;
    reporter_.fact("restart", fmt::format("{} of {}{}: {}", restart, request_.max_restarts,
                                          seconds > 0 ? fmt::format(", in {:g} s", seconds) : "",
                                          cause.substr(0, cause.find('\n'))));
    for (const double end = unix_seconds() + seconds; unix_seconds() < end && !is_asked_to_stop();)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }

  const Request& request_;
  Reporter& reporter_;
  engine::StopSignal& signal_ = catch_stop_signals();
  const double began_ = unix_seconds();
  std::string job_path_;
  std::vector<std::string> overrides_;
  Job job_;
  engine::EventLog events_;
  HostPool hosts_;
  std::string blamed_;  // for the latest failure
  int strikes_ = 0;
  int64_t failed_step_ = -1;  // of the latest failure on these hosts
  bool has_trained_ = false, has_seen_stop_file_ = false;
};

}  // namespace

int supervise(const Request& request, const std::string& job_path, const std::vector<std::string>& overrides,
              Reporter& reporter) {
  return Supervisor(request, job_path, overrides, reporter).run();
}

}  // namespace strata::launcher::launch
