#include "engine/folder/run_record.h"

#include <algorithm>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormat = 2;

int64_t count_in(const Json& value) {
  return value.integer() != nullptr && *value.integer() > 0 ? std::min(*value.integer(), int64_t{1} << 52)
                                                            : 0;
}

}  // namespace

RunRecord RunRecord::read(const fs::path& folder) {
  const Json state = Json::read(folder / kName);
  const Json &finished = member_at(state, "finished"), &job = member_at(state, "job");
  const int64_t format = count_in(member_at(state, "format"));
  if (format < 1 || format > kFormat || finished.boolean() == nullptr || job.object() == nullptr)
    throw InputError("this version of Strata did not write its {}", kName);
  const std::string id(text_at(state, "id"));
  RunRecord record = {.id = id.find_first_not_of("0123456789abcdef") == std::string::npos ? id : "",
                      .is_finished = *finished.boolean(),
                      .steps = count_in(member_at(state, "steps")),
                      .is_suspect = is_true_at(state, "suspect"),
                      .job = job,
                      .settings = member_at(state, "settings")};
  for (const Json& step : items_at(state, "starts")) record.starts.push_back(count_in(step));
  for (const Json& path : items_at(state, "local_paths")) {
    if (path.string() != nullptr && path.string()->starts_with('/'))
      record.local_paths.emplace_back(*path.string());
  }
  for (const Json& skipped : items_at(state, "detours"))
    record.skipped_data.push_back({count_in(member_at(skipped, "first")), count_in(member_at(skipped, "end")),
                                   count_in(member_at(skipped, "spikes"))});
  for (const char* name : {"model", "adapter"}) {
    // Format 1 knows the step only of a finished run's export.
    const int64_t step = format == 1 ? (record.is_finished ? record.steps : 0)
                                     : count_in(member_at(member_at(state, "exports"), name));
    if (step > 0) record.exports[name] = step;
  }
  for (const Json& file : items_at(state, "exported_files")) {
    if (file.string() != nullptr) record.exported_files.insert(*file.string());
  }
  return record;
}

std::optional<RunRecord> RunRecord::of(const fs::path& folder) {
  try {
    return read(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void RunRecord::write(const fs::path& folder) const {
  Json::Array paths, passed;
  for (const fs::path& path : local_paths) paths.emplace_back(path.string());
  for (const auto& [first, end, spikes] : skipped_data)
    passed.emplace_back(Json::Object{{"first", first}, {"end", end}, {"spikes", spikes}});
  const Json state =
      Json::Object{{"format", kFormat},
                   {"id", id},
                   {"finished", is_finished},
                   {"steps", steps},
                   {"starts", Json::Array(starts.begin(), starts.end())},
                   {"local_paths", paths},
                   {"detours", passed},
                   {"suspect", is_suspect},
                   {"job", job},
                   {"settings", settings},
                   {"exports", Json::Object(exports.begin(), exports.end())},
                   {"exported_files", Json::Array(exported_files.begin(), exported_files.end())}};
  write_file_atomically(folder / kName, state.dump(2) + '\n');
}

}  // namespace strata::engine
