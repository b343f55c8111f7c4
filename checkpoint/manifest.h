#pragma once

// What a checkpoint holds, and where. manifest.proto says what the fields mean.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"
#include "core/io/file_system.h"
#include "core/range.h"

namespace strata::checkpoint {

// A checkpoint is written in the lowest of these that can hold it.
inline constexpr int kFormatWithoutScales = 2, kFormatWithoutIndexes = 3, kFormat = 4;
inline constexpr std::string_view kManifestName = "manifest.pb";
inline constexpr int64_t kMostManifestBytes = int64_t{256} << 20;
inline constexpr int64_t kBlockBytes = int64_t{1} << 20;  // the most that one checksum covers

// The kind of the master weights. An optimizer names the kinds of its own tensors.
inline constexpr std::string_view kWeights = "weights";

struct Block {
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// Files that no extent refers to are the model's config.json, its tokenizer and the like.
struct StoredFile {
  std::string name;
  std::vector<Block> blocks;

  int64_t bytes() const { return blocks.empty() ? 0 : blocks.back().offset + blocks.back().bytes; }
};

struct Box {
  Range rows, columns;

  int64_t elements() const { return rows.count * columns.count; }
};

constexpr Box overlap(const Box& a, const Box& b) {
  return {overlap(a.rows, b.rows), overlap(a.columns, b.columns)};
}

// The elements of a row-major matrix, as the end of a row, whole rows and the start of one. None is empty.
std::vector<Box> boxes_of(Range elements, int64_t row_length);

struct Extent {
  Box box;
  int file = 0;
  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t skipped = 0;  // in a tensor with scales: the elements of the block at `offset` before its corner
};

struct SavedTensor {
  std::string name;
  std::string kind;
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  bool exported_transposed = false;
  std::vector<Extent> extents;  // with indexes: only those of the files that have been read
  Range files;                  // with indexes: those that may have some

  int64_t elements() const;
  int64_t row_length() const { return elements() / shape.front(); }
};

struct Mark {
  int64_t steps = 0;
  int64_t tokens = 0;
  double epochs = 0;
};

struct Progress {
  int64_t step = 0;
  int64_t total_steps = 0;
  int64_t updates = 0;
  int64_t sequences = 0;
  int64_t data_position = 0;
  int64_t skipped_in_a_row = 0;
  double smoothed_loss = 0;
  int64_t tokens = 0;
  Mark before, warm;
  double first_loss = 0;
  bool format_1_pace = false;
  double epochs = 0;
};

struct DataOrder {
  struct Phase {
    int64_t sequence_length = 0;
    bool packing = true, shuffle = true, drops_long_rows = false;
    uint64_t seed = 0;
    int64_t sequences = 0;
  };

  struct Source {
    std::string fingerprint;
    int64_t weight = 0, opening_weight = 0;
    std::vector<Phase> phases;
  };

  int64_t first_position = 0;
  std::vector<Source> sources;  // none in format 1
};

struct Identity {
  std::string model, tokenizer, data;
};

struct SavedSetting {
  std::string key, value;
  bool was_auto = false;
};

struct Manifest {
  int format = kFormat;  // of the file that it was read from
  std::string writer;
  int64_t unix_seconds = 0;
  std::string run_id;
  int64_t start = 0;
  int64_t ranks = 1;
  Progress progress;
  Identity identity;
  DataOrder order;
  std::vector<SavedSetting> settings;
  std::vector<StoredFile> files;
  std::vector<SavedTensor> tensors;
  bool is_milestone = false;

  // With indexes, the first of `files` are the ranks', and have no blocks until a Reader has read those.
  int64_t index_bytes = 0;
  uint64_t index_key = 0;
  int64_t rank_bytes = 0;

  int64_t indexed_files() const { return index_bytes > 0 ? ranks : 0; }

  // Each gives null if there is none, after a linear search.
  const StoredFile* find_file(std::string_view name) const;
  const SavedSetting* find_setting(std::string_view key) const;

  std::optional<std::string> value_of(std::string_view key) const;  // of that setting
  int64_t bytes() const;                                            // of all files
};

// Finds the tensors of a manifest, which must outlive it.
class TensorIndex {
 public:
  explicit TensorIndex(const Manifest& manifest);

  const SavedTensor* find(std::string_view name, std::string_view kind) const;  // null if there is none

 private:
  std::map<std::pair<std::string_view, std::string_view>, const SavedTensor*> tensors_;
};

// A checkpoint that a later version of Strata wrote. Unlike damage, it is no reason to use an older one.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

// The contents of a manifest's file.
std::string encode(const Manifest& manifest);

// Any fault is an InputError that starts with `source`. What it returns has passed `check`, and takes memory
// in proportion to `bytes`.
Manifest decode(std::string_view bytes, std::string_view source);

// As `decode`, but without `check`: for one rank's share of a manifest.
Manifest decode_unchecked(std::string_view bytes, std::string_view source);

// Throws an InputError that starts with `source` unless files have plain names, extents lie within their
// files and hold each element once, and the tensors are no larger than the files.
void check(const Manifest& manifest, std::string_view source);

// The same for one file's index, which need not hold every element.
void check_index(const Manifest& index, std::string_view source);

// Whether the extents, as far as they lie in the box, hold each of its elements once.
bool is_tiled(const SavedTensor& tensor, const Box& box);

std::string name_of_rank_file(int64_t rank);

Manifest read_manifest(FileSystem& files, const std::filesystem::path& folder);

}  // namespace strata::checkpoint
