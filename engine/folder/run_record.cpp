#include "engine/folder/run_record.h"

#include <algorithm>

#include "core/error.h"
#include "core/file.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormat = 2;

Json member(const Json& object, std::string_view name) {
  return object.find(name) != nullptr ? *object.find(name) : Json();
}

int64_t count_in(const Json& value) {
  return value.integer() != nullptr && *value.integer() > 0 ? std::min(*value.integer(), int64_t{1} << 52)
                                                            : 0;
}

Json::Array items_in(const Json& value) {
  return value.array() != nullptr ? *value.array() : Json::Array();
}

}  // namespace

RunRecord RunRecord::read(const fs::path& folder) {
  const Json state = Json::read(folder / kName);
  const Json finished = member(state, "finished"), job = member(state, "job"), id = member(state, "id"),
             suspect = member(state, "suspect");
  const int64_t format = count_in(member(state, "format"));
  if (format < 1 || format > kFormat || finished.boolean() == nullptr || job.object() == nullptr)
    throw InputError("this version of Strata did not write its {}", kName);
  const bool has_id =
      id.string() != nullptr && id.string()->find_first_not_of("0123456789abcdef") == std::string::npos;
  RunRecord record = {.id = has_id ? *id.string() : "",
                      .is_finished = *finished.boolean(),
                      .steps = count_in(member(state, "steps")),
                      .is_suspect = suspect.boolean() != nullptr && *suspect.boolean(),
                      .job = job,
                      .settings = member(state, "settings")};
  for (const Json& step : items_in(member(state, "starts"))) record.starts.push_back(count_in(step));
  for (const Json& path : items_in(member(state, "local_paths"))) {
    if (path.string() != nullptr && path.string()->starts_with('/'))
      record.local_paths.emplace_back(*path.string());
  }
  for (const Json& skipped : items_in(member(state, "detours")))
    record.skipped_data.push_back({count_in(member(skipped, "first")), count_in(member(skipped, "end")),
                                   count_in(member(skipped, "spikes"))});
  for (const char* name : {"model", "adapter"}) {
    // Format 1 knows the step only of a finished run's export.
    const int64_t step = format == 1 ? (record.is_finished ? record.steps : 0)
                                     : count_in(member(member(state, "exports"), name));
    if (step > 0) record.exports[name] = step;
  }
  for (const Json& file : items_in(member(state, "exported_files"))) {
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
