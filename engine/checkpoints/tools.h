#pragma once

// The `ckpt` commands. Each path is a checkpoint, or a run folder for its newest. They need no device, and
// hold a few buffers whatever the model's size. A path that leads to no checkpoint is an InputError.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/levels.h"
#include "checkpoint/manifest.h"
#include "core/reporter.h"
#include "engine/environment.h"

namespace strata::engine {

struct ListedCheckpoint {
  std::filesystem::path path;
  checkpoint::Level level = checkpoint::Level::run;
  int64_t step = 0;
  int64_t bytes = 0;
  int64_t unix_seconds = 0;
  std::string fault;  // of its manifest, or a file's size
};

// A run's checkpoints in all the levels that this host sees, oldest first.
std::vector<ListedCheckpoint> list_checkpoints(const std::filesystem::path& run,
                                               const Environment& environment);

struct Inspection {
  // Of the finite elements, but for the count.
  struct Statistics {
    double least = 0, greatest = 0, mean = 0, deviation = 0;
    int64_t non_finite = 0;
  };

  std::filesystem::path path;
  checkpoint::Manifest manifest;
  std::vector<Statistics> statistics;  // for each of its tensors
};

Inspection inspect_checkpoint(const std::filesystem::path& path);

struct Verification {
  std::filesystem::path path;
  int64_t files = 0, bytes = 0;
  std::vector<std::string> faults;  // one for each bad file
};

Verification verify_checkpoint(const std::filesystem::path& path);

struct Comparison {
  struct Tensor {
    std::string name, kind;
    std::string mismatch;  // why the two cannot be compared, if they cannot
    int64_t elements = 0;  // whose bits differ
    double greatest = 0;   // difference between finite ones
  };
  struct Value {
    std::string name, first, second;
  };

  std::filesystem::path first, second;
  std::vector<Tensor> tensors;  // only those that differ, as for the next two
  std::vector<Value> progress;
  std::vector<Value> settings;  // which say how the state came about, and so do not count

  bool is_same() const { return tensors.empty() && progress.empty(); }
};

Comparison compare_checkpoints(const std::filesystem::path& first, const std::filesystem::path& second);

struct ExportRequest {
  enum class Format : uint8_t { hugging_face, peft, hdf5 };

  std::string checkpoint;
  Format format = Format::hugging_face;
  std::string out;             // gets its name only once it is complete
  std::optional<DType> dtype;  // for Hugging Face; auto is the run's export.dtype
};

// Gives the checkpoint that it read.
std::filesystem::path export_checkpoint(const ExportRequest& request, const Environment& environment,
                                        Reporter& reporter);

// The names and values of the counts.
std::vector<std::pair<std::string, int64_t>> counts_of(const checkpoint::Progress& progress);

// As Hugging Face's files have it.
std::vector<int64_t> exported_shape(const checkpoint::SavedTensor& tensor);

}  // namespace strata::engine
