#include "engine/setup/model_source.h"

#include "checkpoint/folder.h"
#include "core/error.h"
#include "core/file.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/job/keys.h"
#include "engine/job/paths.h"
#include "engine/job/run_record.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

constexpr char kKeptBaseRecord[] = "strata_copy.json";
constexpr int64_t kKeptBaseFormat = 1;

std::string source_as_yaml(const Job& job) {
  return to_flow_yaml(find_job_key("model.from")->type.write(job));
}

bool had_same_source(const Job& job, std::string recorded) {
  if (recorded == source_as_yaml(job)) return true;
  // A short relative path reads as a Hub id once its folder is gone.
  if (recorded.ends_with('"')) recorded.pop_back();
  return !path_exists(job.model.from) && has_hub_id_form(job.model.from) &&
         recorded.ends_with("/" + job.model.from) && recorded.find('/') <= 1;
}

std::vector<fs::path> checkpoints_to_resume(const Job& job) {
  std::vector<fs::path> all;
  for (const fs::path& place : {job.output, job.checkpoint.resume.from}) {
    if (place.empty()) continue;
    for (const fs::path& found : checkpoint::checkpoints_at(real_file_system(), place)) all.push_back(found);
  }
  return all;
}

}  // namespace

std::optional<fs::path> checkpoint_named(const fs::path& source) {
  FileSystem& files = real_file_system();
  if (source.empty()) return std::nullopt;
  const std::vector<fs::path> found = checkpoint::checkpoints_at(files, source);
  const bool is_model =
      files.exists(source / "config.json") && !files.exists(source / checkpoint::kManifestName);
  return found.empty() || is_model ? std::nullopt : std::optional(found.front());
}

bool belongs_to_a_run(const fs::path& folder) {
  if (folder.empty()) return false;
  std::error_code absent;
  const fs::path real = fs::canonical(folder, absent);
  const bool is_written_by_runs = real.filename() == "model" || real.filename() == kKeptBaseName;
  return checkpoint_named(folder) ||
         (is_written_by_runs && path_exists(real.parent_path() / RunRecord::kName));
}

std::optional<fs::path> own_checkpoint(const Job& job) {
  for (const fs::path& folder : checkpoints_to_resume(job)) {
    try {
      checkpoint::Reader reader(real_file_system(), folder);
      const checkpoint::SavedSetting* source = reader.manifest().find_setting("model.from");
      if (source == nullptr || !had_same_source(job, source->value)) return std::nullopt;
      for (const checkpoint::StoredFile* small : attachments_in(reader.manifest())) reader.verify(*small);
      return folder;
    } catch (const InputError&) {
      continue;  // resuming reports the damage
    }
  }
  return std::nullopt;
}

std::optional<KeptBase> KeptBase::in(const fs::path& folder) {
  const fs::path file = folder / kKeptBaseRecord;
  if (!path_exists(file)) return std::nullopt;
  const Json record = Json::read(file);
  const Json *format = record.find("format"), *from = record.find("from"), *config = record.find("config"),
             *served = record.find("served_config");
  if (format == nullptr || format->integer() == nullptr || *format->integer() != kKeptBaseFormat ||
      from == nullptr || from->string() == nullptr || config == nullptr || served == nullptr)
    throw InputError("{}: this version of Strata did not write it.", file.string());
  return KeptBase{*from->string(), *config, *served};
}

void KeptBase::record(const fs::path& folder, const Job& job, const Json& config, const Json& served_config) {
  const Json record = Json::Object{{"format", kKeptBaseFormat},
                                   {"from", source_as_yaml(job)},
                                   {"config", config},
                                   {"served_config", served_config}};
  write_file_atomically(folder / kKeptBaseRecord, record.dump(2) + '\n');
}

std::optional<fs::path> find_kept_base(const Job& job) {
  std::vector<fs::path> places;
  if (!job.output.empty()) places.push_back(job.output / kKeptBaseName);
  for (const fs::path& checkpoint : checkpoints_to_resume(job)) {
    if (const std::optional<fs::path> beside = kept_base_beside(checkpoint)) places.push_back(*beside);
  }
  for (const fs::path& place : places) {
    if (const std::optional<KeptBase> kept = KeptBase::in(place); kept && had_same_source(job, kept->from))
      return place;
  }
  return std::nullopt;
}

std::optional<fs::path> kept_base_beside(const fs::path& checkpoint) {
  std::error_code absent;
  const fs::path folder = fs::canonical(checkpoint, absent).parent_path().parent_path() / kKeptBaseName;
  return !absent && path_exists(folder / kKeptBaseRecord) ? std::optional(folder) : std::nullopt;
}

}  // namespace strata
