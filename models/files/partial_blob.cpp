#include <unistd.h>

#include <cerrno>
#include <vector>

#include "core/error.h"
#include "models/files/hub_cache.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr char kPartialSuffix[] = ".incomplete";

// Strata's own, and the one that huggingface_hub 0.x goes on from. Its later versions clear theirs.
std::vector<fs::path> partial_files_of(const fs::path& blob) {
  std::vector<fs::path> paths = {blob.string() + kPartialSuffix};
  const std::string prefix = blob.filename().string() + ".strata-";
  for (const auto& entry : fs::directory_iterator(blob.parent_path())) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && name.ends_with(kPartialSuffix)) paths.push_back(entry.path());
  }
  return paths;
}

}  // namespace

fs::path unique_sibling(const fs::path& path, std::string_view suffix) {
  return fmt::format("{}.strata-{}{}", path.string(), random_name(), suffix);
}

PartialBlob::PartialBlob(fs::path blob)
    : blob_(std::move(blob)),
      writer_(File::append_to(unique_sibling(blob_, kPartialSuffix))),
      reader_(File::open(writer_.path())) {}

PartialBlob::~PartialBlob() {
  std::error_code ignored;
  if (fs::is_empty(writer_.path(), ignored)) fs::remove(writer_.path(), ignored);
}

void PartialBlob::take_over_leftovers(int64_t most_bytes) {
  std::vector<fs::path> leftovers;
  fs::path longest;
  int64_t longest_bytes = 0;
  std::error_code gone;
  for (const fs::path& path : partial_files_of(blob_)) {
    const auto bytes = static_cast<int64_t>(fs::file_size(path, gone));
    if (gone || bytes == 0) continue;  // an empty one is ours, or its writer is just opening it
    leftovers.push_back(path);
    if (bytes <= longest_bytes || bytes > most_bytes) continue;
    longest = path;
    longest_bytes = bytes;
  }
  try {
    if (longest_bytes > 0) copy_bytes(File::open(longest), longest_bytes, writer_);
  } catch (const Error&) {
    clear();  // it changed meanwhile, or the disk has no room for both
  }
  for (const fs::path& path : leftovers) fs::remove(path, gone);
}

void PartialBlob::clear() {
  if (::ftruncate(writer_.descriptor(), 0) != 0) {
    throw fs::filesystem_error("truncate", writer_.path(), std::error_code(errno, std::generic_category()));
  }
}

void PartialBlob::publish() {
  writer_.sync();
  std::error_code error;
  fs::rename(writer_.path(), blob_, error);
  if (!error) return;
  // Another process took the file for a leftover. The copy has a name that none takes.
  File copy = File::create(unique_sibling(blob_, ".whole"));
  copy_bytes(reader_, size(), copy);
  copy.sync();
  fs::rename(copy.path(), blob_);
}

}  // namespace strata::models
