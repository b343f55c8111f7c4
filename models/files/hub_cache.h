#pragma once

// One model's part of the cache that huggingface_hub keeps:
//   models--ORG--NAME/blobs/ETAG               a file's contents
//                    /snapshots/COMMIT/NAME    a link to a blob
//                    /.no_exist/COMMIT/NAME    says that the commit has no such file
//                    /trees/COMMIT.json        all files of the commit, if `hf download` listed them
//                    /refs/main                the newest commit seen
//   .locks/models--ORG--NAME/ETAG.lock         held while the blob is fetched, so that it is fetched once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/file.h"
#include "core/reporter.h"

namespace strata::models {

// Commits and ETags come from a server and become file names, so they must pass these.
bool is_commit(std::string_view text);
bool is_blob_name(std::string_view text);

// Whether the file has the hash that `etag` states: SHA-256 for large files, Git's SHA-1 for others. An ETag
// of neither form, as a mirror may send, states none and matches any file.
bool matches_etag(const File& file, const std::string& etag);

class HubCache {
 public:
  HubCache(const std::filesystem::path& cache_folder, const std::string& id);

  std::string main_commit() const;  // empty if there is none
  std::filesystem::path snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return root_ / "blobs" / etag; }
  bool has(const std::string& commit, const std::string& name) const;
  bool lacks_for_certain(const std::string& commit, const std::string& name) const;
  std::optional<std::set<std::string>> all_files(const std::string& commit) const;  // cached or not

  // These two only save later requests, so a cache that cannot be written is no error.
  void note_main_commit(const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& name) const;

  // Waits for other processes that write this blob. Closing the file lets the next one in.
  File lock_blob(const std::string& etag, Reporter& reporter) const;
  void link(const std::string& commit, const std::string& name, const std::string& etag) const;

 private:
  std::filesystem::path root_;
};

// A download in progress, in a file that no other process writes. That holds without locks, which some
// parallel file systems grant to everyone. Unless published, the file stays for a later run to go on from.
class PartialBlob {
 public:
  explicit PartialBlob(std::filesystem::path blob);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  // Starts from the longest other partial file of at most `most_bytes`, and removes them all. The bytes are
  // copied, because their writer may be alive.
  void take_over_leftovers(int64_t most_bytes);

  const File& contents() const { return reader_; }
  int64_t size() const { return writer_.size(); }
  void append(std::string_view piece) { writer_.write(piece); }
  void clear();

  // Gives the contents the blob's name, in one step.
  void publish();

 private:
  std::filesystem::path blob_;
  File writer_;  // both stay usable after another process has removed the name
  File reader_;
};

// A name beside `path` that no other process chooses, on any host.
std::filesystem::path unique_sibling(const std::filesystem::path& path, std::string_view suffix);

}  // namespace strata::models
