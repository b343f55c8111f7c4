#include "engine/folder/run_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <numeric>

#include "core/error.h"
#include "core/io/file_system.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "engine/folder/events.h"
#include "engine/folder/remembered.h"
#include "engine/folder/replace_export.h"
#include "job/keys.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr const char* kState = RunRecord::kName;
constexpr const char* kEvaluations = "eval.jsonl";
constexpr const char* kTrace = "trace.json";
constexpr const char* kPartialModel = "model.partial";
constexpr const char* kReplacedSuffix = ".replaced";

constexpr double kSecondsBetweenRoutings = 60;

template <typename Fault = InputError>
[[noreturn]] void refuse(
    const Job& job, std::string_view problem,
    std::string_view way_out = "Choose another folder with output=FOLDER, or remove this one") {
  throw Fault("{} is {}, which {}. {}.", job.locate("output"), quote(job.output.string()), problem, way_out);
}

[[noreturn]] void refuse_live(const Job& job) {
  refuse<FolderBusy>(job, "a running job is using",
                     "Wait for it, or choose another folder with output=FOLDER");
}

[[noreturn]] void refuse_unwritable(const Job& job, const std::error_code& cause) {
  refuse(job, fmt::format("cannot be written: {}", cause.message()),
         "Choose another folder with output=FOLDER");
}

// The keys that decide what a run computes, as text.
Json identify(const Job& job) {
  Json identity = Json::Object{};
  for (const job::JobKey& key : job::job_keys()) {
    if (key.identifies_job) identity.set(key.name, key.text_in(job));
  }
  return identity;
}

enum class Autos : uint8_t { open, resolved };

void check_same_job(const Job& job, Autos autos, const Json& earlier) {
  const Json current = identify(job);
  for (const auto& [name, value] : *current.object()) {
    const bool left_to_strata =
        job::find_job_key(name)->default_value().is_auto() &&
        (autos == Autos::open ? *value.string() == "auto" : !job.origins.contains(name));
    if (name == "data.packing" && !job.origins.contains(name)) continue;  // which a fine-tune may turn off
    const Json& before = member_at(earlier, name);
    if (left_to_strata || before.string() == nullptr || before.dump() == value.dump()) continue;
    refuse(job, fmt::format("holds an unfinished run of another job: {} was {} and is now {}", name,
                            quote(*before.string()), quote(*value.string())));
  }
}

void check_no_foreign_files(const Job& job) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(job.output, error)) {
    const std::string name = entry.path().filename();
    const bool is_partial_state = name.starts_with(kState) && name.ends_with(".partial");
    const auto leads_to = [&](const fs::path& scratch) {
      return (job::absolute_path(scratch) / "")
          .string()
          .starts_with((job::absolute_path(entry.path()) / "").string());
    };
    if (name == FolderLock::kName || name == FolderLock::kMutexName || name == "lost+found" ||
        is_partial_state || std::ranges::any_of(job.offload.nvme_paths, leads_to))
      continue;
    refuse(job, fmt::format("is no run folder and already holds {}", quote(name)),
           "Choose a new or empty folder with output=FOLDER");
  }
  if (error) refuse_unwritable(job, error);
}

bool has_lines(const fs::path& file) {
  std::error_code error;
  return fs::file_size(file, error) > 0 && !error;
}

RunRecord read_record(const Job& job) {
  try {
    return RunRecord::read(job.output);
  } catch (const InputError& error) {
    refuse(job, fmt::format("holds a run whose record is unusable ({})", error.what()));
  }
}

// Returns whether the folder holds an unfinished run of this job, and refuses any other contents.
bool check_contents(const Job& job, Autos autos) {
  if (!path_exists(job.output / kState)) {
    if (path_exists(job.output)) check_no_foreign_files(job);
    return false;
  }
  const RunRecord record = read_record(job);
  if (record.is_finished || path_exists(job.output / RunFolder::kModel)) refuse(job, "holds a finished run");
  // A run that recorded nothing, or diverged before it saved, has nothing to lose, whatever its job was.
  if (!record.job.object()->empty() &&
      (has_lines(job.output / kMetricsFile) || has_lines(job.output / kEvaluations)))
    check_same_job(job, autos, record.job);
  return true;
}

// The nearest folder that exists must let us make the rest.
void check_writable(const Job& job) {
  const fs::path nearest = existing_part(job.output);
  if (!fs::is_directory(nearest)) {
    refuse(job, fmt::format("cannot be a folder, as {} is a file", quote(nearest.string())),
           "Choose another folder with output=FOLDER");
  }
  if (::faccessat(AT_FDCWD, nearest.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    refuse_unwritable(job, {errno, std::generic_category()});
  }
}

void check_written(const fs::path& path, const std::error_code& error) {
  if (error) throw Error("{}: cannot write: {}.", path.string(), error.message());
}

// Cuts the file after its last whole line of a step up to this one, and gives that line's step, or -1.
int64_t keep_lines(const fs::path& path, int64_t step) {
  constexpr std::string_view kStart = "{\"step\":";
  std::ifstream file(path);
  int64_t bytes = 0, last = -1;
  for (std::string line; std::getline(file, line) && !file.eof() && line.starts_with(kStart);) {
    int64_t number = INT64_MAX;
    std::from_chars(line.data() + kStart.size(), line.data() + line.size(), number);
    if (number > step) break;
    bytes += std::ssize(line) + 1;
    last = number;
  }
  std::error_code error;
  if (bytes == 0) {
    fs::remove(path, error);
  } else {
    fs::resize_file(path, bytes, error);
  }
  check_written(path, error);
  return last;
}

}  // namespace

void RunFolder::check_room(const Job& job, int64_t model_bytes) {
  // Some network file systems report no size at all.
  const std::optional<int64_t> free_bytes = real_file_system().free_bytes(job.output);
  if (!free_bytes || *free_bytes >= model_bytes) return;
  refuse(job,
         fmt::format("has {} free, and the trained model needs {}", format_bytes(*free_bytes),
                     format_bytes(model_bytes)),
         "Make room, choose another folder with output=FOLDER, or set export.at_end=false");
}

RunFolder::RunFolder(const Job& job) : path_(job.output), settings_(settings_to_remember(job)) {
  check_writable(job);
  lock_ = std::make_unique<FolderLock>(path_);
  if (lock_->is_busy()) refuse_live(job);
  if (path_exists(path_ / kState)) record_ = read_record(job);
  lacks_list_of_files_ = record_.exported_files.empty();
  if (record_.id.empty()) record_.id = random_name();
}

void RunFolder::check_restart(const Job& job) const {
  check_contents(job, Autos::open);
}

void RunFolder::check_trust(const Job& job) const {
  if (!record_.is_suspect || !job.checkpoint.resume.from.empty()) return;
  refuse(job, "holds checkpoints that were saved after its replicas last agreed",
         "Name one with checkpoint.resume=CKPT to go on all the same, or start again with output=FOLDER");
}

void RunFolder::check_more_to_do(const Job& job, int64_t steps) const {
  if (!record_.is_finished || steps > record_.steps) return;
  refuse(job, fmt::format("holds a finished run of {}", count_of(record_.steps, "step")),
         "Lengthen the job to train on, or choose another folder with output=FOLDER");
}

void RunFolder::claim(const Job& resolved, int64_t step, Reporter& reporter) {
  const bool continues = step > 0;
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse_unwritable(resolved, error);
  if (!continues && !path_exists(path_ / kState)) check_no_foreign_files(resolved);
  const FolderLock::Outcome outcome = lock_->acquire();
  if (outcome == FolderLock::Outcome::busy) refuse_live(resolved);
  if (outcome == FolderLock::Outcome::used_meanwhile)
    refuse(resolved, "another job has used while this one started", "Run the command again");
  if (!continues && check_contents(resolved, Autos::resolved) && resolved.checkpoint.resume.from.empty()) {
    reporter.notice(
        fmt::format("{} holds an unfinished run with no checkpoint, so training restarts from step 0.",
                    quote(path_.string())));
  }
  if (path_exists(path_ / kModel)) {
    reporter.notice(fmt::format("{} is from an earlier end of this run, and {}.",
                                quote((path_ / kModel).string()),
                                resolved.export_.at_end ? "will be replaced" : "stays as it is"));
  }
  if (const fs::path& path = resolved.checkpoint.local_path;
      !path.empty() && std::ranges::count(record_.local_paths, job::absolute_path(path)) == 0)
    record_.local_paths.push_back(job::absolute_path(path));
  before_start_ = record_;
  record_.is_finished = record_.is_suspect = false;
  record_.starts.push_back(step);
  record_.job = identify(resolved);
  record_.settings = settings_;
  record_.write(path_);  // first, as it is what makes the other files ours
  write_file_atomically(path_ / "job.yaml", to_yaml(resolved));
}

void RunFolder::rewind(int64_t step) {
  std::vector<fs::path> stale = {path_ / kPartialModel};
  for (const char* name : {kModel, kAdapter}) {
    // The job may have died between the two renames that replace it.
    const fs::path replaced = (path_ / name) += kReplacedSuffix;
    if (!path_exists(replaced)) continue;
    std::error_code error;
    if (!path_exists(path_ / name)) fs::rename(replaced, path_ / name, error);
    check_written(path_ / name, error);
    carry_over(replaced, path_ / name, record_.exported_files);
  }
  if (step == 0) stale.insert(stale.end(), {path_ / kTrace, path_ / RoutingRecord::kName});
  for (const fs::path& path : stale) {
    std::error_code error;
    fs::remove_all(path, error);
    check_written(path, error);
  }
  keep_lines(path_ / kMetricsFile, step == 0 ? -1 : step);
  last_evaluated_ = keep_lines(path_ / kEvaluations, step == 0 ? -1 : step);
  last_step_ = step;
  metrics_ = File::append_to(path_ / kMetricsFile);
  try {
    routing_ = RoutingRecord::read(path_);
  } catch (const InputError&) {
    routing_ = {};  // the next steps make a new one
  }
}

fs::path RunFolder::scratch_path() const {
  return path_ / kPartialModel;
}

void RunFolder::append(const StepMetrics& metrics) {
  Json line = Json::Object{{"step", metrics.step},
                           {"loss", metrics.loss},
                           {"grad_norm", metrics.grad_norm},
                           {"lr", metrics.lr},
                           {"sequences", metrics.sequences},
                           {"tokens", metrics.tokens},
                           {"target_tokens", metrics.target_tokens},
                           {"epoch", metrics.epoch},
                           {"step_seconds", metrics.step_seconds},
                           {"tokens_per_second", metrics.tokens_per_second},
                           {"flops_per_second", metrics.flops_per_second},
                           {"skipped", metrics.skipped}};
  if (!metrics.routing.layers.empty()) {
    Json::Array loads;
    for (const Routing::Layer& layer : metrics.routing.layers)
      loads.emplace_back(std::round(layer.load * 1000) / 1000);
    line.set("router_loss", metrics.routing.loss);
    line.set("expert_load", loads);
  }
  line.set("wait_seconds", std::accumulate(metrics.waits.begin(), metrics.waits.end(), 0.0));
  for (int cause = 0; cause < kWaitCauseCount; ++cause)
    line.set(fmt::format("wait_{}_seconds", kWaitCauseNames[cause]), metrics.waits[cause]);
  last_step_ = metrics.step;
  metrics_->write(line.dump() + '\n');
  routing_.add(metrics);
  unwritten_seconds_ += metrics.step_seconds;
  if (unwritten_seconds_ >= kSecondsBetweenRoutings) write_routing();
}

void RunFolder::write_routing() {
  unwritten_seconds_ = 0;
  if (routing_.layers.empty()) return;
  claim().check();
  routing_.write(path_);
}

void RunFolder::append(int64_t step, const Evaluation& evaluation) {
  claim().check();
  if (!evaluations_) evaluations_ = File::append_to(path_ / kEvaluations);
  Json::Object fields = evaluation.to_json();
  fields.emplace(fields.begin(), "step", step);
  const Json line = std::move(fields);
  evaluations_->write(line.dump() + '\n');
}

void RunFolder::publish(const char* name, const Fill& write) {
  const fs::path partial = path_ / kPartialModel, replaced = (path_ / name) += kReplacedSuffix;
  claim().check();
  std::error_code error;
  fs::create_directory(partial, error);
  check_written(partial, error);
  try {
    write(partial);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial)) {
      if (entry.is_regular_file()) File::open(entry.path()).sync();
    }
  } catch (...) {
    claim().check();
    fs::remove_all(partial, error);
    throw;
  }
  if (lacks_list_of_files_) record_.exported_files.merge(fingerprint_namesakes(path_ / name, partial));
  record_.exported_files.merge(fingerprint_export(partial));
  record_.exports.erase(name);
  write_record();
  if (path_exists(path_ / name)) fs::rename(path_ / name, replaced, error);
  fs::rename(partial, path_ / name, error);
  if (error) {
    throw Error("{}: cannot write: {}. The trained model is complete in {}.", (path_ / name).string(),
                error.message(), partial.string());
  }
  record_.exports[name] = last_step_;
  write_record();
  carry_over(replaced, path_ / name, record_.exported_files);
}

void RunFolder::write_trace(std::string_view json) const {
  claim().check();
  write_file_atomically(path_ / kTrace, json);
}

void RunFolder::write_record() const {
  claim().check();
  record_.write(path_);
}

void RunFolder::sync() {
  claim().check();
  metrics_->sync();
  if (path_exists(path_ / kEvaluations)) File::append_to(path_ / kEvaluations).sync();
}

void RunFolder::set_skipped_data(std::vector<RunRecord::SkippedData> skipped_data) {
  record_.skipped_data = std::move(skipped_data);
  write_record();
}

void RunFolder::mark_suspect() {
  record_.is_suspect = true;
  write_record();
}

void RunFolder::forget_start_unless_saved(int64_t saved_step) {
  if (saved_step > record_.starts.back()) return;
  if (saved_step == 0) {
    record_.job = Json::Object();
    record_.settings = settings_to_remember({});
  } else if (!before_start_.settings.is_null()) {
    record_.settings = before_start_.settings;
  }
  write_record();
}

void RunFolder::finish(int64_t steps) {
  sync();
  record_.is_finished = true;
  record_.steps = steps;
  write_record();
}

}  // namespace strata::engine
