#pragma once

// What model.from stands for. A run prunes its checkpoints and replaces its model/, so another run that
// started from one of those goes on from what it has in its own folder.

#include <filesystem>
#include <optional>
#include <string>

#include "job/job.h"

namespace strata::engine {

// The newest checkpoint that `source` stands for. A model's folder may hold some too, and stands for the
// model.
std::optional<std::filesystem::path> checkpoint_named(const std::filesystem::path& source);

// For a run folder, its model/ or adapter/ if no checkpoint is newer. Else `folder` itself.
std::filesystem::path newest_result(const std::filesystem::path& folder, bool over_equal_checkpoint);

// Whether the folder is a checkpoint, or a model that a run has written in its folder.
bool belongs_to_a_run(const std::filesystem::path& folder);

// The newest sound checkpoint that the job would go on from, if its run had the job's model.from.
std::optional<std::filesystem::path> own_checkpoint(const Job& job);

// The same, if its run had the job's model.tokenizer, and that was a folder or a file.
std::optional<std::filesystem::path> own_tokenizer_folder(const Job& job);

// In a run folder: the model that its adapter and its checkpoints rest on, where the run keeps a copy.
constexpr char kKeptBaseName[] = "base";

// What such a copy says of itself.
struct KeptBase {
  static std::optional<KeptBase> in(const std::filesystem::path& folder);
  static void record(const std::filesystem::path& folder, const Job& job, const Json& config,
                     const Json& served_config);

  std::string from;    // model.from, as YAML
  Json config;         // as the run read it; config.json has the copy's dtype
  Json served_config;  // with the ids of the tokenizer beside it
};

// The copy that stands for the job's model.from.
std::optional<std::filesystem::path> find_kept_base(const Job& job);

// The copy in the run folder of a checkpoint.
std::optional<std::filesystem::path> kept_base_beside(const std::filesystem::path& checkpoint);

}  // namespace strata::engine
