#include "launcher/job_file.h"

#include <cstdlib>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "job/keys.h"
#include "job/settings_reader.h"
#include "job/yaml.h"

namespace strata::launcher {
namespace {

constexpr const char* kCommandLine = "command line";

void set_origins(job::Setting& setting) {
  setting.origin = kCommandLine;
  for (job::Setting& item : setting.items) set_origins(item);
}

// Only a list, a map or quoted text is YAML. The rest is taken as it stands, so that *.txt and a#b are paths.
job::Setting parse_override_value(const std::string& text) {
  if (text.empty() || text == "null" || text == "~") return {};
  const std::string ends = {text.front(), text.back()};
  const bool is_yaml = ends == "[]" || ends == "{}" || ends == "\"\"" || ends == "''";
  return is_yaml ? job::parse_yaml(text, kCommandLine) : job::Setting::bare(text);
}

job::Setting parse_override(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw InputError("{}: {} is not of the form KEY=VALUE, such as optimizer.lr=1e-4.", kCommandLine,
                     quote(text));
  }
  job::Setting settings{.kind = job::Setting::Kind::map,
                        .items = {parse_override_value(text.substr(equals + 1))}};
  settings.items.front().name = text.substr(0, equals);
  set_origins(settings);
  return settings;
}

std::filesystem::path home_folder() {
  const char* variable = std::getenv("HOME");
  return variable != nullptr ? variable : "";
}

Job overridden(Job job, const std::vector<std::string>& overrides) {
  for (const std::string& text : overrides) {
    for (const std::string& key : apply_settings(parse_override(text), {.home = home_folder()}, job))
      job.stated.overridden.insert(key);
  }
  if (job.model.lora) job.model.lora = job::with_defaults(*job.model.lora);
  return job;
}

}  // namespace

Job job_of_overrides(const std::vector<std::string>& overrides) {
  return overridden({}, overrides);
}

Job read_job(const std::filesystem::path& path, const std::vector<std::string>& overrides) {
  Job job;
  job.file = path;
  const job::Setting settings = job::parse_yaml(read_file(path, job::kMaxYamlBytes), path.string());
  if (settings.kind == job::Setting::Kind::map) {
    for (const std::string& key :
         apply_settings(settings, {.base = path.parent_path(), .home = home_folder()}, job))
      job.stated.in_file[key] = job.text_of(key);
  } else if (settings.kind != job::Setting::Kind::null) {
    throw InputError("{}: expected job keys such as 'output: runs/demo', but found {}.", settings.origin,
                     describe(settings));
  }
  return overridden(std::move(job), overrides);
}

}  // namespace strata::launcher
