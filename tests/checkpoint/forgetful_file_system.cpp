#include "tests/checkpoint/forgetful_file_system.h"

#include <cstring>

#include "core/error.h"
#include "tests/namespaces.h"

namespace strata {

class ForgetfulFileSystem::Handle final : public OpenFile {
 public:
  Handle(ForgetfulFileSystem& system, const fs::path& path, std::shared_ptr<Node> node)
      : OpenFile(path), system_(system), node_(std::move(node)) {}

  int64_t size() const override {
    const std::lock_guard lock(system_.mutex_);
    return std::ssize(node_->bytes);
  }

  void resize(int64_t bytes) override {
    const auto lock = system_.change("resize", path());
    node_->bytes.resize(bytes);
  }

  void read_at(int64_t offset, std::span<std::byte> into) override {
    const std::lock_guard lock(system_.mutex_);
    if (offset + into.size() > node_->bytes.size()) throw Error("{}: the file ends early.", path().string());
    std::memcpy(into.data(), node_->bytes.data() + offset, into.size());
  }

  void write_at(int64_t offset, std::span<const std::byte> from) override {
    const auto lock = system_.change("write", path());
    node_->bytes.resize(std::max(node_->bytes.size(), offset + from.size()));
    std::memcpy(node_->bytes.data() + offset, from.data(), from.size());
  }

  void sync() override {
    const auto lock = system_.change("sync", path());
    node_->synced_bytes = node_->bytes;
  }

 private:
  ForgetfulFileSystem& system_;
  std::shared_ptr<Node> node_;
};

void ForgetfulFileSystem::apply(const Entries& change, Entries& entries) {
  for (const auto& [name, node] : change) {
    entries.erase(name);
    if (node) entries[name] = node;
  }
}

std::shared_ptr<ForgetfulFileSystem::Node> ForgetfulFileSystem::survivor(const Node& node, double survival,
                                                                         std::mt19937& random) {
  std::bernoulli_distribution survives(survival);
  auto left = std::make_shared<Node>(Node{.is_folder = node.is_folder, .entries = node.synced_entries});
  left->bytes = left->synced_bytes = survives(random) ? node.bytes : node.synced_bytes;
  for (const Entries& change : node.changes) {
    if (survives(random)) apply(change, left->entries);
  }
  for (auto& [name, child] : left->entries) child = survivor(*child, survival, random);
  left->synced_entries = left->entries;
  return left;
}

std::unique_ptr<ForgetfulFileSystem> ForgetfulFileSystem::crash(double survival, std::mt19937& random) {
  const std::lock_guard lock(mutex_);
  auto after = std::make_unique<ForgetfulFileSystem>();
  after->root_ = survivor(*root_, survival, random);
  return after;
}

std::unique_lock<std::mutex> ForgetfulFileSystem::change(std::string_view operation, const fs::path& path) {
  if (before_change) before_change(operation, path);
  return std::unique_lock(mutex_);
}

std::shared_ptr<ForgetfulFileSystem::Node> ForgetfulFileSystem::find(const fs::path& path) const {
  std::shared_ptr<Node> node = root_;
  for (const fs::path& name : path.relative_path()) {
    const auto found = node->entries.find(name);
    if (found == node->entries.end()) return nullptr;
    node = found->second;
  }
  return node;
}

void ForgetfulFileSystem::edit(const fs::path& folder, const Entries& change) {
  const std::shared_ptr<Node> node = find(folder);
  if (!node) throw Error("{}: there is no such folder.", folder.string());
  apply(change, node->entries);
  node->changes.push_back(change);
}

std::unique_ptr<OpenFile> ForgetfulFileSystem::open(const fs::path& path) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Node> node = find(path);
  if (!node || node->is_folder) throw InputError("{}: there is no such file.", path.string());
  return std::make_unique<Handle>(*this, path, node);
}

std::unique_ptr<OpenFile> ForgetfulFileSystem::open_to_write(const fs::path& path) {
  const auto lock = change("create", path);
  if (!find(path)) edit(path.parent_path(), {{path.filename(), std::make_shared<Node>(Node{false})}});
  return std::make_unique<Handle>(*this, path, find(path));
}

bool ForgetfulFileSystem::exists(const fs::path& path) {
  const std::lock_guard lock(mutex_);
  return find(path) != nullptr;
}

std::vector<std::string> ForgetfulFileSystem::list(const fs::path& folder) {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  if (const std::shared_ptr<Node> node = find(folder)) {
    for (const auto& [name, child] : node->entries) names.push_back(name);
  }
  return names;
}

void ForgetfulFileSystem::make_folder(const fs::path& folder, Privacy /*privacy*/) {
  const auto lock = change("make", folder);
  if (!find(folder)) edit(folder.parent_path(), {{folder.filename(), std::make_shared<Node>()}});
}

void ForgetfulFileSystem::rename(const fs::path& from, const fs::path& to) {
  const auto lock = change("rename", from);
  STRATA_CHECK(from.parent_path() == to.parent_path());
  if (!find(from) || find(to)) throw Error("{}: cannot rename it to {}.", from.string(), to.string());
  edit(from.parent_path(), {{from.filename(), nullptr}, {to.filename(), find(from)}});
}

void ForgetfulFileSystem::remove(const fs::path& path) {
  const auto lock = change("remove", path);
  const std::shared_ptr<Node> node = find(path);
  if (node && !node->entries.empty()) throw Error("{}: the folder is not empty.", path.string());
  if (node) edit(path.parent_path(), {{path.filename(), nullptr}});
}

void ForgetfulFileSystem::sync_folder(const fs::path& folder) {
  const auto lock = change("sync", folder);
  const std::shared_ptr<Node> node = find(folder);
  if (!node) throw Error("{}: there is no such folder.", folder.string());
  node->synced_entries = node->entries;
  node->changes.clear();
}

std::unique_ptr<FileSystem::Lock> ForgetfulFileSystem::try_lock(const fs::path& folder) {
  struct Holder : Lock {
    std::shared_ptr<void> token = std::make_shared<char>();
  };
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Node> node = find(folder);
  if (!node || !node->lock.expired()) return nullptr;
  auto holder = std::make_unique<Holder>();
  node->lock = holder->token;
  return holder;
}

}  // namespace strata
