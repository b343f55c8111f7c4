#include "engine/folder/remembered.h"

#include <algorithm>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "engine/folder/events.h"
#include "engine/folder/run_record.h"
#include "job/keys.h"
#include "job/settings_reader.h"
#include "job/yaml.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;
using KeyNames = std::vector<std::string_view>;

bool is_among(std::string_view name, const KeyNames& names) {
  return std::ranges::find(names, name) != names.end();
}

bool decides_results(const job::JobKey& key) {
  return key.identifies_job || key.section() == "export" ||
         is_among(key.name, {"deterministic", "recovery.spike_factor"});
}

bool is_remembered(const job::JobKey& key) {
  if (is_among(key.name, {"checkpoint.resume", "checkpoint.allow_changes"})) return false;
  return decides_results(key) || key.name == "train.eval_every" ||
         is_among(key.section(), {"checkpoint", "recovery"});
}

// The key, and those that take its place.
KeyNames group_of(std::string_view name) {
  if (KeyNames held_out = {"data.eval", "data.eval_fraction"}; is_among(name, held_out)) return held_out;
  for (const KeyNames& group : job::alternative_keys()) {
    if (is_among(name, group)) return group;
  }
  return {name};
}

std::string text_in_file(const Job& job, std::string_view name) {
  const auto entry = job.stated.in_file.find(name);
  return entry != job.stated.in_file.end() ? entry->second : "";
}

// A run folder of format 1 has only its resolved job. If the job file has not been saved since that was
// written, any difference between them came from an override.
Json settings_of_format_1(const Job& job) {
  const fs::path path = job.output / "job.yaml";
  Job ran;
  const job::Setting settings = job::parse_yaml(read_file(path, job::kMaxYamlBytes), path.string());
  if (settings.kind == job::Setting::Kind::map) job::apply_settings(settings, {}, ran);
  for (const job::JobKey& key : job::job_keys()) {
    const bool follows_others =
        is_among(key.name, {"train.precision", "export.dtype", "checkpoint.local_every"});
    if (!follows_others && (ran.origins.contains(key.name) || job.stated.in_file.contains(key.name)))
      ran.stated.remembered.emplace(key.name);
  }
  std::error_code unknown;
  if (!job.file.empty() && fs::last_write_time(job.file, unknown) < fs::last_write_time(path, unknown))
    ran.stated.in_file = job.stated.in_file;
  // What this one deletes cannot be had back, so it is never taken for an edit.
  if (job.stated.in_file.contains("checkpoint.keep"))
    ran.stated.in_file["checkpoint.keep"] = text_in_file(job, "checkpoint.keep");
  // Their paths differ too when a project has moved, and the checkpoint knows them by their contents.
  std::erase_if(ran.stated.in_file, [](const auto& entry) {
    return is_among(job::find_job_key(entry.first)->section(), {"model", "data"});
  });
  return settings_to_remember(ran);
}

bool would_prune_more(const Job& job, const Job& run) {
  return job.checkpoint.keep > 0 && (run.checkpoint.keep == 0 || job.checkpoint.keep < run.checkpoint.keep);
}

// "train.epochs=2": the keys of the group that are set, or else the first.
std::string spell_out(const Job& job, const KeyNames& group) {
  const auto is_set = [&](std::string_view name) { return job.origins.contains(name); };
  const auto set = std::ranges::find_if(group, is_set);
  const std::string_view name = set != group.end() ? *set : group.front();
  return fmt::format("{}={}", name, job.text_of(name));
}

}  // namespace

Json settings_to_remember(const Job& job) {
  Json::Object given, file;
  for (const job::JobKey& key : job::job_keys()) {
    if (!is_remembered(key)) continue;
    const std::string in_file = text_in_file(job, key.name);
    if (!in_file.empty()) file.emplace_back(key.name, in_file);
    if (!in_file.empty() || job.stated.overridden.contains(key.name) ||
        job.stated.remembered.contains(key.name))
      given.emplace_back(key.name, key.text_in(job));
  }
  return Json::Object{{"given", given}, {"file", file}};
}

Job with_remembered_settings(Job job) {
  const std::optional<RunRecord> record = job.output.empty() ? std::nullopt : RunRecord::of(job.output);
  if (!record || EventLog(job.output).last_step() == 0) return job;  // a run without a step binds no job
  if (record->settings.is_null() && !path_exists(job.output / "job.yaml")) return job;
  const Json settings = record->settings.is_null() ? settings_of_format_1(job) : record->settings;
  const Json &given = member_at(settings, "given"), &file = member_at(settings, "file");
  const std::string origin = (job.output / RunRecord::kName).string();
  const auto restore = [&](const job::JobKey& key, Job& into) {
    job::Setting value = job::parse_yaml(text_at(given, key.name), origin);
    value.origin = origin;
    key.assign(value, {}, into);
    into.stated.remembered.emplace(key.name);
  };
  const auto was_given = [&](const job::JobKey& key) { return !text_at(given, key.name).empty(); };
  Job run;
  for (const job::JobKey& key : job::job_keys()) {
    if (was_given(key)) restore(key, run);
  }

  const Job asked = job;
  const auto is_stated_anew = [&](std::string_view name) {
    const std::string in_file = text_in_file(asked, name);
    return asked.stated.overridden.contains(name) || (!in_file.empty() && in_file != text_at(file, name));
  };
  const auto has_value_in_file = [&](std::string_view name) {
    return asked.stated.in_file.contains(name) && !job::find_job_key(name)->type.write(asked).is_auto();
  };
  for (const job::JobKey& key : job::job_keys()) {
    const KeyNames group = group_of(key.name);
    if (!is_remembered(key) || !was_given(key) || std::ranges::any_of(group, is_stated_anew)) continue;
    if (std::ranges::none_of(group, has_value_in_file)) {
      restore(key, job);
    } else if (key.text_in(asked) != key.text_in(run) &&
               (decides_results(key) || (key.name == "checkpoint.keep" && would_prune_more(asked, run)))) {
      throw InputError(
          "{} has {}, but the run in {} was started with the override {}. Give one of the two on the command "
          "line: the run's to go on as before, or the file's to change it.",
          asked.file.string(), quote(spell_out(asked, group)), quote(job.output.string()),
          quote(spell_out(run, group)));
    }
  }
  return job;
}

}  // namespace strata::engine
