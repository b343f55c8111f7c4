#include "engine/folder/events.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <sstream>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"

namespace strata::engine {
namespace {

constexpr int64_t kEventFormat = 1;
constexpr const char* kEvents = "events.jsonl";

double to_milliseconds(double seconds) {
  return std::round(seconds * 1000) / 1000;
}

bool is_orderly_end(const RunEvent& event) {
  return event.kind == "stop" || event.kind == "finish";
}

bool is_rollback(const RunEvent& event) {
  return event.kind == "failure" || event.kind == "rollback";
}

// Without parsing the line, since there may be millions.
double number_after(std::string_view line, std::string_view key) {
  double value = 0;
  if (const size_t at = line.find(key); at != std::string_view::npos)
    std::from_chars(line.begin() + at + key.size(), line.end(), value);
  return value > 0 && value < 0x1p56 ? value : 0;
}

std::string end_of(const std::filesystem::path& path, int64_t most_bytes) {
  try {
    const File file = File::open(path);
    const int64_t size = file.size(), bytes = std::min(size, most_bytes);
    return file.read_at(size - bytes, bytes);
  } catch (const Error&) {
    return "";
  }
}

}  // namespace

double RunEvent::number(std::string_view field, double absent) const {
  if (const bool* flag = member_at(line, field).boolean()) return *flag ? 1 : 0;
  return number_at(line, field, absent);
}

std::string RunEvent::text(std::string_view field) const {
  return std::string(text_at(line, field));
}

std::vector<RunEvent> EventLog::read() const {
  std::vector<RunEvent> events;
  std::ifstream file(folder_ / kEvents);
  for (std::string line; std::getline(file, line);) {
    try {
      RunEvent event = {.line = Json::parse(line, kEvents)};
      event.kind = event.text("event");
      event.time = event.number("time");
      if (!event.kind.empty()) events.push_back(std::move(event));
    } catch (const InputError&) {
      continue;
    }
  }
  return events;
}

int64_t EventLog::last_step() const {
  std::string text = end_of(folder_ / kMetricsFile, 1 << 14);
  text.resize(text.rfind('\n') == std::string::npos ? 0 : text.rfind('\n'));
  return static_cast<int64_t>(number_after(text.substr(text.rfind('\n') + 1), "{\"step\":"));
}

double EventLog::usual_step_seconds() const {
  const std::string text = end_of(folder_ / kMetricsFile, 1 << 20);
  std::istringstream lines(text.substr(text.find('\n') + 1));
  std::vector<double> seconds;
  for (std::string line; std::getline(lines, line);)
    seconds.push_back(number_after(line, "\"step_seconds\":"));
  std::ranges::sort(seconds);
  return seconds.empty() ? 0 : seconds[seconds.size() / 2];
}

double EventLog::last_sign_of_life() const {
  struct stat status {};
  if (::stat((folder_ / kMetricsFile).c_str(), &status) != 0) return 0;
  return static_cast<double>(status.st_mtim.tv_sec) + 1e-9 * static_cast<double>(status.st_mtim.tv_nsec);
}

double EventLog::training_share(double until) const {
  double wall = 0, since = -1, latest = std::max(until, last_sign_of_life());
  for (const RunEvent& event : read()) {
    latest = std::max(latest, event.time);
    if (event.kind == "start" && since < 0) since = event.time - event.number("start_up_seconds");
    if (!is_orderly_end(event) || since < 0) continue;
    wall += event.time - since;
    since = -1;
  }
  if (since >= 0) wall += latest - since;

  double training = 0;
  std::ifstream metrics(folder_ / kMetricsFile);
  for (std::string line; std::getline(metrics, line);) training += number_after(line, "\"step_seconds\":");
  return wall > 0 ? std::min(training / wall, 1.0) : 0;
}

void EventLog::add(std::string_view kind, const Json::Object& fields, double time) const {
  Json::Object line = {{"event", std::string(kind)}, {"time", to_milliseconds(time)}};
  line.insert(line.end(), fields.begin(), fields.end());
  const std::string last = end_of(folder_ / kEvents, 1);
  try {
    File::append_to(folder_ / kEvents)
        .write((last.empty() || last == "\n" ? "" : "\n") + Json(line).dump() + '\n');
  } catch (const Error&) {
    return;
  }
}

void EventLog::add_failure(const Failure& failure, double time) const {
  add("failure",
      {{"step", last_step() + 1},
       {"cause", failure.cause},
       {"rank", failure.rank < 0 ? Json() : Json(failure.rank)},
       {"would_repeat", failure.would_repeat}},
      time);
}

void EventLog::add_start(int64_t step, int ranks, double began, const Json::Object& more) const {
  bool is_open = false;
  double started = 0, failed = 0;
  for (const RunEvent& event : read()) {
    if (event.kind == "start") started = event.time;
    if (event.kind == "start" || event.kind == "phase" || event.kind == "replan" || is_orderly_end(event)) {
      is_open = event.kind == "start";
      failed = 0;
    }
    if (is_rollback(event) && failed == 0) failed = event.time;
  }
  if (is_open && failed == 0) {
    failed = std::max(started, last_sign_of_life());
    add_failure({"The job left no message: it was killed, or its host went down."}, failed);
  }
  const double now = unix_seconds();
  Json::Object fields = {{"format", kEventFormat},
                         {"step", step},
                         {"ranks", ranks},
                         {"start_up_seconds", to_milliseconds(now - began)}};
  if (failed > 0) {
    fields.emplace_back("lost_steps", std::max<int64_t>(last_step() - step, 0));
    fields.emplace_back("recovery_seconds", to_milliseconds(now - failed));
  }
  fields.insert(fields.end(), more.begin(), more.end());
  add("start", fields, now);
}

void EventLog::add_end(std::string_view kind, int64_t step, const std::string& cause) const {
  Json::Object fields = {{"step", step}, {"training_share", training_share(unix_seconds())}};
  if (!cause.empty()) fields.emplace_back("cause", cause);
  add(kind, fields);
}

}  // namespace strata::engine
