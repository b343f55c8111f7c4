#include "engine/job/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "core/error.h"
#include "core/text.h"
#include "engine/job/keys.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kStateFormat = 1;
constexpr const char* kState = "run.json";
constexpr const char* kLock = ".lock";
constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kEvaluations = "eval.jsonl";
constexpr const char* kTrace = "trace.json";
constexpr const char* kModel = "model";
constexpr const char* kPartialModel = "model.partial";

[[noreturn]] void refuse(
    const Job& job, std::string_view problem,
    std::string_view way_out = "Choose another folder with output=FOLDER, or remove this one") {
  throw InputError("{} is {}, which {}. {}.", job.locate("output"), quote(job.output.string()), problem,
                   way_out);
}

[[noreturn]] void refuse_live(const Job& job) {
  refuse(job, "a running job is using", "Wait for it, or choose another folder with output=FOLDER");
}

[[noreturn]] void refuse_unwritable(const Job& job, const std::error_code& cause) {
  refuse(job, fmt::format("cannot be written: {}", cause.message()),
         "Choose another folder with output=FOLDER");
}

// The keys that decide what a run computes, as text.
Json identify(const Job& job) {
  Json identity = Json::Object{};
  for (const JobKey& key : job_keys()) {
    if (key.identifies_job && key.type.missing_feature.empty()) {
      identity.set(key.name, to_flow_yaml(key.type.write(job)));
    }
  }
  return identity;
}

enum class Autos : uint8_t { open, resolved };

void check_same_job(const Job& job, Autos autos, const Json& earlier) {
  const Json current = identify(job);
  for (const auto& [name, value] : *current.object()) {
    const bool left_to_strata =
        find_job_key(name)->default_value().is_auto() &&
        (autos == Autos::open ? *value.string() == "auto" : !job.origins.contains(name));
    const Json* before = earlier.find(name);
    if (left_to_strata || before == nullptr || before->string() == nullptr || before->dump() == value.dump())
      continue;
    refuse(job, fmt::format("holds an unfinished run of another job: {} was {} and is now {}", name,
                            quote(*before->string()), quote(*value.string())));
  }
}

void check_no_foreign_files(const Job& job) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(job.output, error)) {
    const std::string name = entry.path().filename();
    const bool is_partial_state = name.starts_with(kState) && name.ends_with(".partial");
    if (name == kLock || name == "lost+found" || is_partial_state) continue;
    refuse(job, fmt::format("is no run folder and already holds {}", quote(name)),
           "Choose a new or empty folder with output=FOLDER");
  }
  if (error) refuse_unwritable(job, error);
}

bool has_lines(const fs::path& file) {
  std::error_code error;
  return fs::file_size(file, error) > 0 && !error;
}

// Returns whether the folder holds an unfinished run of this job, and refuses any other contents.
bool check_contents(const Job& job, Autos autos) {
  if (!path_exists(job.output / kState)) {
    check_no_foreign_files(job);
    return false;
  }
  Json state;
  try {
    state = Json::read(job.output / kState);
  } catch (const InputError& error) {
    refuse(job, fmt::format("holds a run whose record is damaged ({})", error.what()));
  }
  const Json* format = state.find("format");
  const Json* finished = state.find("finished");
  const Json* earlier = state.find("job");
  if (format == nullptr || format->integer() == nullptr || *format->integer() != kStateFormat ||
      finished == nullptr || finished->boolean() == nullptr || earlier == nullptr ||
      earlier->object() == nullptr) {
    refuse(job, fmt::format("holds a {} that this version of Strata did not write", kState));
  }
  if (*finished->boolean() || path_exists(job.output / kModel)) refuse(job, "holds a finished run");
  // A run that recorded nothing has nothing to lose, whatever its job was.
  if (has_lines(job.output / kMetrics) || has_lines(job.output / kEvaluations))
    check_same_job(job, autos, *earlier);
  return true;
}

fs::path nearest_existing(const Job& job) {
  fs::path nearest = fs::absolute(job.output);
  while (!path_exists(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
  return nearest;
}

// The nearest folder that exists must let us make the rest.
void check_writable(const Job& job) {
  const fs::path nearest = nearest_existing(job);
  if (!fs::is_directory(nearest)) {
    refuse(job, fmt::format("cannot be a folder, as {} is a file", quote(nearest.string())),
           "Choose another folder with output=FOLDER");
  }
  if (::faccessat(AT_FDCWD, nearest.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    refuse_unwritable(job, {errno, std::generic_category()});
  }
}

// The kernel drops the lock when its holder ends, however it ends.
File lock_folder(const Job& job, Reporter& reporter) {
  check_writable(job);
  std::error_code error;
  fs::create_directories(job.output, error);
  if (error) refuse_unwritable(job, error);
  if (!path_exists(job.output / kState) && !path_exists(job.output / kLock)) check_no_foreign_files(job);
  File lock = File::append_to(job.output / kLock);
  if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) refuse_live(job);
    reporter.notice(
        fmt::format("The file system of {} has no locks, so nothing keeps a second job out of it.",
                    quote(job.output.string())));
  }
  return lock;
}

void check_written(const fs::path& path, const std::error_code& error) {
  if (error) throw Error("{}: cannot write: {}.", path.string(), error.message());
}

}  // namespace

void RunFolder::check(const Job& job) {
  check_writable(job);
  if (!path_exists(job.output)) return;
  if (path_exists(job.output / kLock)) {
    const File lock = File::open(job.output / kLock);
    if (::flock(lock.descriptor(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) refuse_live(job);
  }
  check_contents(job, Autos::open);
}

void RunFolder::check_room(const Job& job, int64_t model_bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(nearest_existing(job), unknown);
  // Some network file systems report no size at all.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(model_bytes)) return;
  refuse(job,
         fmt::format("has {} free, and the trained model needs {}",
                     format_bytes(static_cast<int64_t>(space.available)), format_bytes(model_bytes)),
         "Make room, choose another folder with output=FOLDER, or set export.at_end=false");
}

RunFolder::RunFolder(const Job& resolved, Reporter& reporter)
    : path_(resolved.output), identity_(identify(resolved)), lock_(lock_folder(resolved, reporter)) {
  if (check_contents(resolved, Autos::resolved)) {
    reporter.notice(
        fmt::format("{} holds an unfinished run with no checkpoint, so training restarts from step 0.",
                    quote(path_.string())));
    for (const char* name : {kMetrics, kEvaluations, kTrace, kPartialModel}) {
      std::error_code error;
      fs::remove_all(path_ / name, error);
      check_written(path_ / name, error);
    }
  }
  write_state(false);  // first, as it is what makes the other files ours
  write_file_atomically(path_ / "job.yaml", to_yaml(resolved));
  metrics_ = File::create(path_ / kMetrics);
}

void RunFolder::append(const StepMetrics& metrics) {
  const Json line = Json::Object{{"step", metrics.step},
                                 {"loss", metrics.loss},
                                 {"grad_norm", metrics.grad_norm},
                                 {"lr", metrics.lr},
                                 {"tokens", metrics.tokens},
                                 {"target_tokens", metrics.target_tokens},
                                 {"epoch", metrics.epoch},
                                 {"step_seconds", metrics.step_seconds},
                                 {"tokens_per_second", metrics.tokens_per_second},
                                 {"flops_per_second", metrics.flops_per_second},
                                 {"skipped", metrics.skipped}};
  metrics_->write(line.dump() + '\n');
}

void RunFolder::append(int64_t step, const Evaluation& evaluation) {
  if (!evaluations_) evaluations_ = File::create(path_ / kEvaluations);
  const Json line = Json::Object{{"step", step},
                                 {"loss", evaluation.loss},
                                 {"perplexity", evaluation.perplexity},
                                 {"tokens", evaluation.tokens}};
  evaluations_->write(line.dump() + '\n');
}

void RunFolder::publish_model(const std::function<void(const fs::path& folder)>& write) {
  const fs::path partial = path_ / kPartialModel;
  std::error_code error;
  fs::create_directory(partial, error);
  check_written(partial, error);
  try {
    write(partial);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial)) {
      if (entry.is_regular_file()) File::open(entry.path()).sync();
    }
  } catch (...) {
    fs::remove_all(partial, error);
    throw;
  }
  fs::rename(partial, path_ / kModel, error);
  if (error) {
    throw Error("{}: cannot write: {}. The trained model is complete in {}.", (path_ / kModel).string(),
                error.message(), partial.string());
  }
}

void RunFolder::write_trace(std::string_view json) const {
  write_file_atomically(path_ / kTrace, json);
}

void RunFolder::finish() {
  metrics_->sync();
  if (evaluations_) evaluations_->sync();
  write_state(true);
}

void RunFolder::write_state(bool finished) const {
  const Json state = Json::Object{{"format", kStateFormat}, {"finished", finished}, {"job", identity_}};
  write_file_atomically(path_ / kState, state.dump(2) + '\n');
}

}  // namespace strata
