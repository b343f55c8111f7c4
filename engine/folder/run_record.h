#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"

namespace strata::engine {

// What a run folder's run.json says.
struct RunRecord {
  static constexpr const char* kName = "run.json";

  // Samples that the run passes over, after a loss spike.
  struct SkippedData {
    int64_t first = 0, end = 0;
    int64_t spikes = 1;
  };

  // Throws an InputError with only the fault.
  static RunRecord read(const std::filesystem::path& folder);

  // Nothing if there is none, or it cannot be read.
  static std::optional<RunRecord> of(const std::filesystem::path& folder);

  void write(const std::filesystem::path& folder) const;

  std::string id;  // random, and the same for every start of the run
  bool is_finished = false;
  int64_t steps = 0;                               // if it is finished
  std::vector<int64_t> starts;                     // the step that each went on from
  std::vector<std::filesystem::path> local_paths;  // every checkpoint.local_path that it has had
  std::vector<SkippedData> skipped_data;           // in order, and apart
  bool is_suspect = false;  // its replicas diverged, and its checkpoints may hold the fault
  Json job;                 // the keys that decide what it computes

  // From format 2.
  Json settings;                           // see remembered.h
  std::map<std::string, int64_t> exports;  // the step of model/ and of adapter/
  std::set<std::string> exported_files;    // see replace_export.h
};

}  // namespace strata::engine
