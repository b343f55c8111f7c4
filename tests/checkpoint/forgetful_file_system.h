#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "core/io/file_system.h"

namespace strata {

// A file system in memory that knows what has been synced, and so what a loss of power could leave.
class ForgetfulFileSystem final : public FileSystem {
 public:
  // Runs before each operation that changes or syncs something, and may throw.
  std::function<void(std::string_view operation, const std::filesystem::path& path)> before_change;
  std::optional<int64_t> room;

  // What is left after a crash, in which each change that was not synced survives with this chance.
  std::unique_ptr<ForgetfulFileSystem> crash(double survival, std::mt19937& random);

  std::unique_ptr<OpenFile> open(const std::filesystem::path& path) override;
  std::unique_ptr<OpenFile> open_to_write(const std::filesystem::path& path) override;
  bool exists(const std::filesystem::path& path) override;
  std::vector<std::string> list(const std::filesystem::path& folder) override;
  void make_folder(const std::filesystem::path& folder, Privacy privacy) override;
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void remove(const std::filesystem::path& path) override;
  void sync_folder(const std::filesystem::path& folder) override;
  std::optional<int64_t> free_bytes(const std::filesystem::path& /*path*/) override { return room; }
  std::unique_ptr<Lock> try_lock(const std::filesystem::path& folder) override;

 private:
  struct Node;
  class Handle;
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  struct Node {
    bool is_folder = true;
    std::string bytes, synced_bytes;
    Entries entries, synced_entries;
    std::vector<Entries> changes;  // since the last sync; each is atomic, and null removes a name
    std::weak_ptr<void> lock;
  };

  static void apply(const Entries& change, Entries& entries);
  static std::shared_ptr<Node> survivor(const Node& node, double survival, std::mt19937& random);
  std::unique_lock<std::mutex> change(std::string_view operation, const std::filesystem::path& path);
  std::shared_ptr<Node> find(const std::filesystem::path& path) const;
  void edit(const std::filesystem::path& folder, const Entries& change);

  std::mutex mutex_;
  std::shared_ptr<Node> root_ = std::make_shared<Node>();
};

}  // namespace strata
