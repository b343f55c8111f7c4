#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "core/file.h"
#include "core/json.h"
#include "core/reporter.h"
#include "engine/job/job.h"
#include "engine/observer.h"

namespace strata {

// The folder that `output` names, locked for one job. Results are never overwritten in silence: a finished
// run, a live one, another job's, and a folder of other files are refused with an InputError. An unfinished
// run of the same job restarts with a notice.
class RunFolder {
 public:
  // Refuses what the constructor would, but writes nothing, so that it can come before loading.
  static void check(const Job& job);

  // Refuses a folder whose disk has no room for the trained model.
  static void check_room(const Job& job, int64_t model_bytes);

  // `resolved` is the job with its `auto` values filled in and nothing else changed. Writes job.yaml.
  RunFolder(const Job& resolved, Reporter& reporter);

  const std::filesystem::path& path() const { return path_; }

  void append(const StepMetrics& metrics);                  // a line of metrics.jsonl
  void append(int64_t step, const Evaluation& evaluation);  // a line of eval.jsonl

  // `write` fills an empty folder, which gets the name model/ only once it is complete.
  void publish_model(const std::function<void(const std::filesystem::path& folder)>& write);

  void write_trace(std::string_view json) const;

  void finish();

 private:
  void write_state(bool finished) const;

  std::filesystem::path path_;
  Json identity_;
  File lock_;
  std::optional<File> metrics_;
  std::optional<File> evaluations_;
};

}  // namespace strata
