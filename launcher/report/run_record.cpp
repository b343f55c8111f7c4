#include "launcher/report/run_record.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <map>

#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"

namespace strata::launcher::report {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kShownRanks = 8;

// For what cannot be negative; 0 if it is missing.
double amount(const Json& object, std::string_view key) {
  const double value = number_at(object, key, 0);
  return value > 0 ? std::min(value, 0x1p56) : 0;
}

// A last line without its end is still being written.
void for_each_line(const fs::path& path,
                   const std::function<void(const std::string& line, const std::string& origin)>& take) {
  if (!path_exists(path)) return;
  File::open(path);  // says why, if it cannot be read
  std::ifstream file(path);
  int64_t count = 0;
  for (std::string line; std::getline(file, line) && !file.eof();)
    take(line, fmt::format("{}:{}", path.string(), ++count));
}

void for_each_step(const fs::path& path, const std::function<void(double step, const Json& row)>& take) {
  for_each_line(path, [&](const std::string& line, const std::string& origin) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) return;
    const Json row = Json::parse(line, origin);
    if (number_at(row, "step", -1) < 0) throw InputError("{}: the line has no step.", origin);
    take(amount(row, "step"), row);
  });
}

std::vector<TierUse> read_memory(const fs::path& path) {
  std::vector<TierUse> fullest;
  if (!path_exists(path)) return fullest;
  const Json record = Json::read(path);
  const Json::Array* ranks = member_at(record, "ranks").array();
  if (number_at(record, "format", 0) != 1 || ranks == nullptr)
    throw InputError("{}: this version of Strata did not write it.", path.string());
  for (const char* tier : {"device", "host", "nvme"}) {
    TierUse most;
    for (int64_t rank = 0; rank < std::ssize(*ranks); ++rank) {
      const Json& parts = member_at((*ranks)[rank], tier);
      TierUse use = {rank, tier};
      for (size_t i = 0; i < use.bytes.size(); ++i) use.bytes[i] = amount(parts, TierUse::kParts[i]);
      if (use.total() > most.total()) most = use;
    }
    if (most.total() > 0) fullest.push_back(most);
  }
  return fullest;
}

// The trace has an event on each line, so one of any size can be read.
std::vector<Lane> read_lanes(const fs::path& path, int64_t& ranks_left_out) {
  std::map<std::pair<double, double>, Lane> lanes;
  for_each_line(path, [&](const std::string& line, const std::string& origin) {
    if (!line.starts_with("{\"name\"")) return;
    const Json event = Json::parse(std::string_view(line).substr(0, line.rfind('}') + 1), origin);
    const double rank = amount(event, "pid");
    ranks_left_out = std::max(ranks_left_out, static_cast<int64_t>(rank) + 1 - kShownRanks);
    if (rank >= kShownRanks) return;
    const std::pair key(rank, amount(event, "tid"));
    if (text_at(event, "ph") == "X") {
      lanes[key].spans.push_back({std::string(text_at(event, "name")), std::string(text_at(event, "cat")),
                                  amount(event, "ts") / 1e6, amount(event, "dur") / 1e6});
    } else if (text_at(event, "name") == "thread_name") {
      lanes[key].name = fmt::format("rank {}, {}", rank, text_at(member_at(event, "args"), "name"));
    }
  });
  std::vector<Lane> ordered;
  ordered.reserve(lanes.size());
  for (auto& [key, lane] : lanes) ordered.push_back(std::move(lane));
  return ordered;
}

// A step runs from one start of the first forward pass to the next. The first step has no update and the last
// no successor to overlap with, so the one before the last is the most usual.
Timeline read_timeline(const fs::path& path) {
  Timeline timeline;
  timeline.lanes = read_lanes(path, timeline.ranks_left_out);
  std::vector<double> starts;
  double end = 0;
  const Span* first = nullptr;
  for (const Lane& lane : timeline.lanes) {
    const bool is_first_lane = first == nullptr;
    for (const Span& span : lane.spans) {
      end = std::max(end, span.start_seconds + span.seconds);
      if (first == nullptr && span.kind.starts_with("forward")) first = &span;
      if (is_first_lane && first != nullptr && span.name == first->name) starts.push_back(span.start_seconds);
    }
  }
  if (starts.size() > 2) {
    end = starts.back();
    starts.pop_back();
  }
  if (starts.empty() || end <= starts.back()) return {};
  const double start = starts.back();
  timeline.step = std::ssize(starts);
  timeline.seconds = end - start;
  for (Lane& lane : timeline.lanes) {
    std::erase_if(lane.spans, [&](const Span& span) {
      return span.start_seconds >= end || span.start_seconds + span.seconds < start;
    });
    for (Span& span : lane.spans) span.start_seconds -= start;
  }
  std::erase_if(timeline.lanes, [](const Lane& lane) { return lane.spans.empty(); });
  return timeline;
}

std::vector<SavedStep> read_checkpoints(const fs::path& folder) {
  FileSystem& files = real_file_system();
  std::vector<SavedStep> all;
  for (const int64_t step : checkpoint::list_steps(files, folder)) {
    SavedStep& saved = all.emplace_back(SavedStep{checkpoint::name_of_step(step)});
    try {
      const checkpoint::Manifest manifest = checkpoint::read_manifest(files, folder / saved.name);
      saved = {saved.name, "", manifest.unix_seconds, manifest.bytes(), manifest.ranks};
    } catch (const Error& error) {
      saved.fault = error.what();
    }
  }
  return all;
}

}  // namespace

RunRecord read_run(const fs::path& folder) {
  if (!path_exists(folder / "run.json"))
    throw InputError(
        "{}: this is no run folder, as it has no run.json. Name the folder that a job's output key names.",
        folder.string());
  RunRecord run = {.name = fs::canonical(folder).filename(),
                   .is_finished = is_true_at(Json::read(folder / "run.json"), "finished")};
  if (path_exists(folder / "job.yaml")) run.job = read_file(folder / "job.yaml", Json::kMaxFileBytes);
  for_each_step(folder / "metrics.jsonl", [&](double step, const Json& row) {
    run.loss.push_back({step, number_at(row, "loss", NAN)});
    run.grad_norm.push_back({step, number_at(row, "grad_norm", NAN)});
    run.rate.push_back({step, number_at(row, "lr", NAN)});
    run.tokens_per_second.push_back({step, number_at(row, "tokens_per_second", NAN)});
    run.tokens += amount(row, "tokens");
    run.seconds += amount(row, "step_seconds");
    run.skipped_steps += is_true_at(row, "skipped") ? 1 : 0;
    if (const std::span loads = items_at(row, "expert_load"); !loads.empty()) {
      run.layer_loads.clear();
      for (const Json& load : loads)
        run.layer_loads.push_back({static_cast<double>(run.layer_loads.size() + 1), number_of(load, NAN)});
      run.worst_load.push_back({step, std::ranges::max(run.layer_loads, {}, &Point::value).value});
      run.router_loss.push_back({step, number_at(row, "router_loss", NAN)});
    }
  });
  for_each_step(folder / "eval.jsonl", [&](double step, const Json& row) {
    run.held_out_loss.push_back({step, number_at(row, "loss", NAN)});
    if (const Json::Object* sets = member_at(row, "sets").object()) {
      for (const auto& [name, set] : *sets)
        run.losses_of_sets[name].push_back({step, number_at(set, "loss", NAN)});
    }
  });
  run.memory = read_memory(folder / "memory.json");
  run.timeline = read_timeline(folder / "trace.json");
  run.checkpoints = read_checkpoints(folder / checkpoint::kFolderName);
  run.events = engine::EventLog(folder).read();
  run.training_share = engine::EventLog(folder).training_share();
  return run;
}

}  // namespace strata::launcher::report
