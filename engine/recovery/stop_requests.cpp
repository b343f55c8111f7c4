#include "engine/recovery/stop_requests.h"

#include <algorithm>
#include <csignal>

#include "core/file.h"
#include "engine/folder/events.h"

namespace strata::engine {
namespace {

std::string_view name_of_signal(int number) {
  if (number == SIGHUP) return "SIGHUP";
  return number == SIGUSR1 ? "SIGUSR1" : number == SIGTERM ? "SIGTERM" : "SIGINT";
}

}  // namespace

StopRequests::StopRequests(const Job& job, const Environment& environment, Ranks& ranks)
    : job_(job), ranks_(ranks), signal_(environment.stop_signal), should_stop_(environment.should_stop) {
  if (signal_ != nullptr) signal_->is_heard = true;
}

std::string StopRequests::agree(std::optional<double> next_seconds) {
  std::string own;
  if (const int number = signal_ != nullptr ? signal_->number.load() : 0; number != 0) {
    own = name_of_signal(number);
    if (ranks_.size() > 1) own += fmt::format(" to rank {}", ranks_.rank());
  } else if (should_stop_ && should_stop_()) {
    own = "the program";
  } else if (ranks_.is_first() && path_exists(job_.output / kStopFile)) {
    own = "the STOP file";
  } else if (ranks_.is_first() && next_seconds && job_.train.time_limit > 0 &&
             unix_seconds() + *next_seconds > unix_seconds(ranks_.vitals().born) + job_.train.time_limit) {
    own = "train.time_limit";
  }
  return ranks_.group().first_given(own);
}

bool StopRequests::owes_stop(int64_t step) {
  const std::vector<RunEvent> events =
      ranks_.is_first() ? EventLog(job_.output).read() : std::vector<RunEvent>();
  const auto is_that_stop = [&](const RunEvent& event) {
    return event.kind == "stop" && event.number("step") == static_cast<double>(step);
  };
  return ranks_.of_first(std::ranges::count_if(events, is_that_stop)) == 0;
}

void StopRequests::acknowledge() const {
  std::error_code absent;
  if (ranks_.is_first()) std::filesystem::remove(job_.output / kStopFile, absent);
}

}  // namespace strata::engine
