#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "core/file.h"
#include "core/reporter.h"
#include "engine/folder/folder_lock.h"
#include "engine/folder/routing_record.h"
#include "engine/folder/run_record.h"
#include "engine/observer.h"
#include "job/job.h"

namespace strata::engine {

// The folder that `output` names, locked for one job. Results are never overwritten in silence: a finished
// run, a live one, another job's, and a folder of other files are refused with an InputError.
class RunFolder {
 public:
  static constexpr const char* kModel = "model";
  static constexpr const char* kAdapter = "adapter";

  // Refuses a folder whose disk has no room for the trained model.
  static void check_room(const Job& job, int64_t model_bytes);

  // Takes the lock of an existing run. Writes nothing, nor do the next three, so they can come before
  // loading.
  explicit RunFolder(const Job& job);

  // Refuses to start from step 0, unless the folder is new or holds an unfinished run of the same job.
  void check_restart(const Job& job) const;

  // Refuses to go on from suspect checkpoints, unless the job names one.
  void check_trust(const Job& job) const;

  // Refuses to go on with a finished run, unless it is now longer.
  void check_more_to_do(const Job& job, int64_t steps) const;

  // Makes and locks the folder, and writes job.yaml. `resolved` is the job with its `auto` values filled in
  // and nothing else changed, and `step` that of the run's own checkpoint that it goes on from. At 0, an
  // unfinished run restarts with a notice.
  void claim(const Job& resolved, int64_t step, Reporter& reporter);

  // Drops the lines of all that came after this step; at 0, all lines.
  void rewind(int64_t step);

  const std::filesystem::path& path() const { return path_; }
  const FolderClaim& claim() const { return lock_->claim(); }
  const RunRecord& record() const { return record_; }
  std::filesystem::path scratch_path() const;  // free for any use until the model is published

  void append(const StepMetrics& metrics);                  // a line of metrics.jsonl
  void append(int64_t step, const Evaluation& evaluation);  // a line of eval.jsonl
  bool has_evaluated(int64_t step) const { return last_evaluated_ == step; }

  // Once the folder is rewound. Appending a step updates it, and now and then writes it.
  const RoutingRecord& routing() const { return routing_; }
  void write_routing();

  // Makes the lines so far durable. Safe from any thread.
  void sync();

  // `write` fills an empty folder, which gets its name only once it is complete.
  using Fill = std::function<void(const std::filesystem::path& folder)>;
  void publish(const char* name, const Fill& write);  // kModel or kAdapter

  void write_trace(std::string_view json) const;

  void set_skipped_data(std::vector<RunRecord::SkippedData> skipped_data);
  void mark_suspect();

  // After a start that ruined the model. If none of its steps is saved, its keys bind no later start.
  void forget_start_unless_saved(int64_t saved_step);

  void finish(int64_t steps);

 private:
  void write_record() const;

  std::filesystem::path path_;
  RunRecord record_, before_start_;
  Json settings_;  // to remember
  std::unique_ptr<FolderLock> lock_;
  int64_t last_step_ = 0;
  bool lacks_list_of_files_ = false;  // as a run of format 1 does
  std::optional<File> metrics_;
  std::optional<File> evaluations_;
  int64_t last_evaluated_ = -1;
  RoutingRecord routing_;
  double unwritten_seconds_ = 0;  // of the steps since that was written
};

}  // namespace strata::engine
