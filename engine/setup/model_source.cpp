#include "engine/setup/model_source.h"

#include "checkpoint/folder.h"
#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/folder/run_record.h"
#include "job/paths.h"
#include "models/files/adapter.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr char kKeptBaseRecord[] = "strata_copy.json";
constexpr int64_t kKeptBaseFormat = 1;

bool was_absolute_path(std::string_view recorded) {
  return recorded.starts_with('/') || recorded.starts_with("\"/");
}

// A short relative path reads as a Hub id once its folder is gone.
bool was_folder_named(const std::string& name, std::string recorded) {
  if (recorded.ends_with('"')) recorded.pop_back();
  return !path_exists(name) && job::has_hub_id_form(name) && recorded.ends_with("/" + name) &&
         was_absolute_path(recorded);
}

bool had_same_source(const Job& job, const std::string& recorded) {
  return recorded == job.text_of("model.from") || was_folder_named(job.model.from, recorded);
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

fs::path newest_result(const fs::path& folder, bool over_equal_checkpoint) {
  const std::vector<int64_t> saved =
      checkpoint::list_steps(real_file_system(), folder / checkpoint::kFolderName);
  RunRecord record = RunRecord::of(folder).value_or(RunRecord());
  fs::path newest = folder;
  int64_t step = saved.empty() ? 0 : saved.front() + (over_equal_checkpoint ? 0 : 1);
  for (const auto& [name, config] :
       {std::pair<const char*, std::string_view>{"adapter", models::kAdapterConfigName},
        {"model", "config.json"}}) {
    if (!path_exists(folder / name / config) || record.exports[name] < step) continue;
    newest = folder / name;
    step = record.exports[name];
  }
  return newest;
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
      if (!had_same_source(job, reader.manifest().value_of("model.from").value_or(""))) return std::nullopt;
      for (const checkpoint::StoredFile* small : attachments_in(reader.manifest())) reader.verify(*small);
      return folder;
    } catch (const InputError&) {
      continue;  // resuming reports the damage
    }
  }
  return std::nullopt;
}

std::optional<fs::path> own_tokenizer_folder(const Job& job) {
  std::optional<fs::path> folder = own_checkpoint(job);
  if (!folder) return std::nullopt;
  const checkpoint::Manifest manifest = checkpoint::read_manifest(real_file_system(), *folder);
  const std::string saved = manifest.value_of("model.tokenizer").value_or("");
  const bool is_same = was_absolute_path(saved) && (saved == job.text_of("model.tokenizer") ||
                                                    was_folder_named(job.model.tokenizer, saved));
  return is_same ? folder : std::nullopt;
}

std::optional<KeptBase> KeptBase::in(const fs::path& folder) {
  const fs::path file = folder / kKeptBaseRecord;
  if (!path_exists(file)) return std::nullopt;
  const Json record = Json::read(file);
  const std::string* from = member_at(record, "from").string();
  const Json *config = record.find("config"), *served = record.find("served_config");
  if (number_at(record, "format", 0) != kKeptBaseFormat || from == nullptr || config == nullptr ||
      served == nullptr)
    throw InputError("{}: this version of Strata did not write it.", file.string());
  return KeptBase{*from, *config, *served};
}

void KeptBase::record(const fs::path& folder, const Job& job, const Json& config, const Json& served_config) {
  const Json record = Json::Object{{"format", kKeptBaseFormat},
                                   {"from", job.text_of("model.from")},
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

}  // namespace strata::engine
