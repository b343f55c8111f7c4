#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "checkpoint/manifest.h"
#include "core/tensor.h"

namespace strata::checkpoint {

class BlockSource;

// Reads any rectangle of any tensor, whichever ranks wrote it, in bounded memory. Every byte is checked
// against its checksum first. A missing, short or damaged file is an InputError that names it. For one
// thread.
class Reader {
 public:
  // Reads only the manifest.
  Reader(FileSystem& files, const std::filesystem::path& folder);
  // `source` refers to the same manifest, which gains the indexes that are read. Tensors are looked for in
  // `likely_file` first.
  Reader(std::shared_ptr<Manifest> manifest, std::unique_ptr<BlockSource> source, int likely_file);
  ~Reader();

  const Manifest& manifest() const { return *manifest_; }

  // Says that this will be read, after what was expected before, so that the disk can work ahead. Reading in
  // another order is slower, but correct.
  void expect(const SavedTensor& tensor, const Box& box);

  // `into` has the box's shape, and any float dtype.
  void read(const SavedTensor& tensor, const Box& box, Tensor into);

  // Of a tensor with scales: each element's code, and the scale of its block. `scales` is fp32 and has the
  // box's shape, and `codes` has its stride.
  void read_codes(const SavedTensor& tensor, const Box& box, uint8_t* codes, Tensor scales);

  // Elements [first, first + values.size()), in row-major order.
  void read(const SavedTensor& tensor, int64_t first, std::span<float> values);

  // A small file, such as config.json.
  std::string read(const StoredFile& file);

  // What the file should have, of which a rank's index may have to tell.
  int64_t bytes_of(const StoredFile& file);

  // Checks the file's size and every block.
  void verify(const StoredFile& file);

 private:
  void read_index(int file);

  // The manifest's tensor of that name and kind, with at least its extents in the box.
  const SavedTensor& locate(const SavedTensor& tensor, const Box& box);

  std::shared_ptr<Manifest> manifest_;
  std::unique_ptr<BlockSource> source_;
  TensorIndex tensors_{*manifest_};
  std::set<int> read_indexes_;
  int likely_file_ = -1;
};

}  // namespace strata::checkpoint
