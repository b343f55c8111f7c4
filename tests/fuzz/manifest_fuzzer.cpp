// Any bytes are refused with an InputError, or are a manifest whose tensors can all be read.

#include "checkpoint/index.h"
#include "checkpoint/reader.h"
#include "core/io/checksum.h"
#include "tests/checkpoint/forgetful_file_system.h"
#include "tests/checkpoint/manifest_bytes.h"

namespace strata::checkpoint {
namespace {

constexpr int64_t kMostReadBytes = 1 << 20;

// Over files of zeros.
void read_tensors(Manifest manifest) {
  ForgetfulFileSystem files;
  for (StoredFile& file : manifest.files) {
    const std::string zeros(file.bytes(), '\0');
    files.write_file("/" + file.name, zeros);
    for (Block& block : file.blocks)
      block.checksum = checksum(std::as_bytes(std::span(zeros).first(block.bytes)));
  }
  files.write_file("/" + std::string(kManifestName), encode(manifest));
  Reader reader(files, "/");
  for (const SavedTensor& tensor : reader.manifest().tensors) {
    std::vector<float> values(tensor.elements(), 1);
    reader.read(tensor, 0, values);
    STRATA_CHECK(values == std::vector<float>(values.size(), 0));
  }
}

// Of one of two ranks, whose manifest lists the same tensors.
void read_as_index(const std::string& bytes) {
  try {
    Manifest manifest = {.ranks = 2,
                         .files = {{name_of_rank_file(0)}, {name_of_rank_file(1)}},
                         .tensors = decode_unchecked(bytes, "input").tensors,
                         .index_bytes = index_bytes_for(std::ssize(bytes))};
    for (SavedTensor& tensor : manifest.tensors)
      tensor = {tensor.name, tensor.kind, tensor.dtype, tensor.shape, false, {}, {0, 2}};
    add_index(seal_index(bytes, manifest, 1), 1, "input", manifest);
    for (const SavedTensor& tensor : manifest.tensors) {
      for (const Extent& extent : tensor.extents) STRATA_CHECK(extent.offset < manifest.files[1].bytes());
    }
  } catch (const InputError&) {
    return;
  }
}

void fuzz(std::string bytes) {
  // Without the right checksum, no change would reach the parser.
  if (bytes.size() >= kFormatOffset) bytes = with_checksum(bytes);
  read_as_index(bytes);
  Manifest manifest;
  try {
    manifest = decode(bytes, "input");
  } catch (const InputError&) {
    return;
  }
  if (manifest.index_bytes == 0 && manifest.bytes() <= kMostReadBytes) read_tensors(std::move(manifest));
}

}  // namespace
}  // namespace strata::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  strata::checkpoint::fuzz({data, data + size});
  return 0;
}
