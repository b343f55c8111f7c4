#include "models/files/hub_cache.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <vector>

#include "core/error.h"
#include "core/json_fields.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw Error("{}: cannot make this folder of the model cache: {}. Set HF_HOME to a writable folder.",
                folder.string(), error.message());
  }
}

void write_note(const fs::path& path, std::string_view text) {
  try {
    make_folder(path.parent_path());
    write_file_atomically(path, text);
  } catch (const Error&) {
    return;  // a shared cache is often read-only
  }
}

std::string hex_digest(const EVP_MD* algorithm, std::string_view prefix, const File& file) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const auto check = [&](int result) {
    if (result != 1) throw Error("{}: OpenSSL could not compute its checksum.", file.path().string());
  };
  check(context ? EVP_DigestInit_ex(context.get(), algorithm, nullptr) : 0);
  check(EVP_DigestUpdate(context.get(), prefix.data(), prefix.size()));
  std::vector<char> chunk(size_t{1} << 18);
  for (int64_t done = 0, size = file.size(); done < size; done += std::ssize(chunk)) {
    const int64_t bytes = std::min<int64_t>(std::ssize(chunk), size - done);
    file.read_at(done, chunk.data(), bytes);
    check(EVP_DigestUpdate(context.get(), chunk.data(), bytes));
  }
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned length = 0;
  check(EVP_DigestFinal_ex(context.get(), digest, &length));
  return fmt::format("{:02x}", fmt::join(digest, digest + length, ""));
}

}  // namespace

bool is_commit(std::string_view text) {
  return is_hex(text, 40);
}

bool is_blob_name(std::string_view text) {
  constexpr std::string_view kAllowed = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_";
  return !text.empty() && text.size() <= 128 && text.find_first_not_of(kAllowed) == std::string_view::npos;
}

bool matches_etag(const File& file, const std::string& etag) {
  if (is_hex(etag, 64)) return hex_digest(EVP_sha256(), "", file) == etag;
  if (is_hex(etag, 40))
    return hex_digest(EVP_sha1(), fmt::format("blob {}{}", file.size(), '\0'), file) == etag;
  return true;
}

HubCache::HubCache(const fs::path& cache_folder, const std::string& id) {
  std::string name = "models--" + id;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  root_ = cache_folder / name;
}

std::string HubCache::main_commit() const {
  const fs::path path = root_ / "refs" / "main";
  if (!is_file(path)) return "";
  const std::string commit = read_file(path, 4096).substr(0, 40);
  return is_commit(commit) ? commit : "";
}

bool HubCache::has(const std::string& commit, const std::string& name) const {
  return is_file(snapshot(commit) / name);
}

bool HubCache::lacks_for_certain(const std::string& commit, const std::string& name) const {
  if (const auto files = all_files(commit)) return !files->contains(name);
  return is_file(root_ / ".no_exist" / commit / name);
}

std::optional<std::set<std::string>> HubCache::all_files(const std::string& commit) const {
  Json tree;
  try {
    tree = Json::read(root_ / "trees" / (commit + ".json"));
  } catch (const InputError&) {
    return std::nullopt;
  }
  const Json::Object* files = member_at(tree, "files").object();
  if (member_at(tree, "format_version").dump() != "1" || files == nullptr) return std::nullopt;
  std::set<std::string> names;
  for (const auto& member : *files) names.insert(member.first);
  return names;
}

void HubCache::note_main_commit(const std::string& commit) const {
  if (main_commit() != commit) write_note(root_ / "refs" / "main", commit);
}

void HubCache::note_absent(const std::string& commit, const std::string& name) const {
  write_note(root_ / ".no_exist" / commit / name, "");
}

File HubCache::lock_blob(const std::string& etag, Reporter& reporter) const {
  const fs::path folder = root_.parent_path() / ".locks" / root_.filename();
  make_folder(folder);
  make_folder(root_ / "blobs");
  File lock = File::append_to(folder / (etag + ".lock"));
  // Where locks fail, or are granted to everyone, each process fetches a copy of its own.
  if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    reporter.waiting(fmt::format("Waiting for another process that is downloading into {}.", root_.string()));
    while (::flock(lock.descriptor(), LOCK_EX) != 0 && errno == EINTR) continue;
  }
  return lock;
}

void HubCache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  if (has(commit, name)) return;
  const fs::path path = snapshot(commit) / name;
  make_folder(path.parent_path());
  // Renamed into place, as another process may be making the same link, or already be using it.
  const fs::path fresh = unique_sibling(path, ".link");
  std::error_code error;
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), fresh, error);
  fs::rename(error ? blob(etag) : fresh, path, error);  // a file system without links gets the blob itself
  if (error && !has(commit, name)) throw Error("{}: cannot write: {}.", path.string(), error.message());
}

}  // namespace strata::models
