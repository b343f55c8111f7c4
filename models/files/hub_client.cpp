#include "models/files/hub_client.h"

#include <charconv>
#include <thread>
#include <utility>

#include "core/text.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxFailuresInARow = 4;
constexpr int64_t kProgressFromBytes = int64_t{1} << 20;

std::string unquoted(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

// -1 unless the text is a whole number.
int64_t parse_size(const std::string& text) {
  int64_t value = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, value).ptr == end ? value : -1;
}

void check_free_space(const RemoteFile& file, const File& partial) {
  std::error_code error;
  const uint64_t available = fs::space(partial.path(), error).available;
  const int64_t needed = file.bytes - partial.size();
  if (!error && std::cmp_greater(needed, available)) {
    throw InputError(
        "{}: downloading {} needs {}, and {} is free. Make room, or set HF_HOME to a larger disk.",
        partial.path().parent_path().string(), quote(file.name), format_bytes(needed),
        format_bytes(static_cast<int64_t>(available)));
  }
}

}  // namespace

HubClient::HubClient(std::string id, const HubSettings& settings, Reporter& reporter)
    : id_(std::move(id)), settings_(settings), reporter_(reporter), http_(settings) {
  while (settings_.endpoint.ends_with('/')) settings_.endpoint.pop_back();
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, revision, percent_encode(name));
}

void HubClient::refuse(const HttpResponse& response) const {
  const int64_t status = response.status;
  if (status >= 500 || status == 408 || status == 429) throw NetworkError("HTTP status {}", status);
  const char* advice = settings_.token.empty() ? "set HF_TOKEN" : "check that HF_TOKEN gives access to it";
  if (response.header("x-error-code") == "GatedRepo") {
    throw HubUnavailable("The model is gated: accept its terms at {}/{}, and {}.", settings_.endpoint, id_,
                         advice);
  }
  if (status == 401 || status == 403 || status == 404) {
    throw HubUnavailable("{} shows no such model (HTTP status {}). Check the spelling; if it is private, {}.",
                         settings_.endpoint, status, advice);
  }
  throw HubUnavailable("{} answered with HTTP status {}.", settings_.endpoint, status);
}

void HubClient::pause_after(int failures) const {
  if (failures > 0) std::this_thread::sleep_for(settings_.retry_pause * (1 << (failures - 1)));
}

std::optional<RemoteFile> HubClient::look_up(const std::string& revision, const std::string& name) {
  // The Hub describes a large file in its redirect to the store that holds it.
  const HttpResponse response = http_.head(url_of(revision, name), "x-linked-size");
  const bool pinned = is_commit(revision);
  if (response.status == 404 && (pinned || response.header("x-error-code") == "EntryNotFound")) {
    return std::nullopt;
  }
  if (response.status != 200 && response.redirect.empty()) refuse(response);

  const auto either = [&](const std::string& first, const std::string& second) {
    return response.header(response.headers.contains(first) ? first : second);
  };
  RemoteFile file{.name = name,
                  .commit = pinned ? revision : response.header("x-repo-commit"),
                  .etag = unquoted(either("x-linked-etag", "etag")),
                  .bytes = parse_size(either("x-linked-size", "content-length"))};
  if (!is_commit(file.commit) || !is_blob_name(file.etag) || file.bytes < 0) {
    throw HubUnavailable(
        "{} gave no valid commit, ETag and size for {}. Check HF_ENDPOINT and any proxy on the way.",
        settings_.endpoint, quote(name));
  }
  return file;
}

std::optional<RemoteFile> HubClient::look_up_patiently(const std::string& revision, const std::string& name) {
  for (int failures = 0;; pause_after(failures)) {
    try {
      return look_up(revision, name);
    } catch (const NetworkError&) {
      if (++failures == kMaxFailuresInARow) throw;
    }
  }
}

void HubClient::download(const RemoteFile& file, const HubCache& cache) {
  const File lock = cache.lock_blob(file.etag, reporter_);
  if (cache.has(file.commit, file.name)) return;
  const fs::path blob = cache.blob(file.etag), partial = blob.string() + ".incomplete";
  if (!fs::exists(blob)) {
    // What an earlier run left may be damaged, so a wrong hash earns one more try from the start.
    for (bool resumed = fs::exists(partial);; resumed = false) {
      complete(file, partial);
      if (matches_etag(File::open(partial), file.etag)) break;
      fs::remove(partial);
      if (resumed) continue;
      throw Error("{}: {} arrived with the wrong checksum and was discarded. Run the command again.", id_,
                  quote(file.name));
    }
    fs::rename(partial, blob);
  }
  cache.link(file.commit, file.name, file.etag);
}

void HubClient::complete(const RemoteFile& file, const fs::path& partial) {
  File output = File::append_to(partial);
  if (output.size() > file.bytes) fs::resize_file(partial, 0);
  check_free_space(file, output);
  int failures = 0;
  for (int64_t furthest = output.size(); output.size() < file.bytes; pause_after(failures)) {
    try {
      append_rest(file, output);
      break;
    } catch (const NetworkError&) {
      failures = output.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, output.size());
      if (failures == kMaxFailuresInARow) throw;
    }
  }
  output.sync();
}

void HubClient::append_rest(const RemoteFile& file, File& partial) {
  const std::string task = "downloading " + file.name;
  int64_t written = partial.size();
  const auto receive = [&](int64_t offset, std::string_view piece) {
    if (offset != written) fs::resize_file(partial.path(), 0);  // the server started over
    written = offset + std::ssize(piece);
    if (written > file.bytes) {
      fs::resize_file(partial.path(), 0);
      throw Error("{}: the server sent more of {} than the {} bytes it announced.", id_, quote(file.name),
                  file.bytes);
    }
    partial.write(piece);
    if (file.bytes >= kProgressFromBytes) reporter_.progress(task, written, file.bytes);
  };
  const HttpResponse response = http_.get(url_of(file.commit, file.name), written, receive);
  if (response.status != 200 && response.status != 206) refuse(response);
  if (written < file.bytes)
    throw NetworkError("{} ended after {} of {} bytes", quote(file.name), written, file.bytes);
}

}  // namespace strata
