#include "models/files/hub_client.h"

#include <algorithm>
#include <charconv>
#include <thread>
#include <utility>

#include "core/json_fields.h"
#include "core/text.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxRetries = 5;  // in a row, as in huggingface_hub
constexpr std::chrono::hours kLongestWait{1};
constexpr int kMaxListingPages = 100;
constexpr int64_t kProgressFromBytes = int64_t{1} << 20;

std::string unquoted(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

std::optional<int64_t> parse_size(const std::string& text) {
  int64_t value = -1;
  const char* end = text.data() + text.size();
  const bool is_whole = std::from_chars(text.data(), end, value).ptr == end && value >= 0;
  return is_whole ? std::optional(value) : std::nullopt;
}

// The Hub states its limit as `RateLimit: "resolvers";r=0;t=55`: no request remains, for 55 seconds.
std::chrono::seconds requested_wait(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  constexpr std::string_view kSpent = ";r=0;t=";
  const size_t at = limit.find(kSpent);
  if (response.status != 429 || at == std::string::npos) return response.retry_after;
  int seconds = 0;
  std::from_chars(limit.data() + at + kSpent.size(), limit.data() + limit.size(), seconds);
  return std::chrono::seconds(seconds);
}

void throw_if_transient(const HttpResponse& response) {
  if (response.status < 500 && response.status != 408 && response.status != 429) return;
  throw ServerBusy(response.status, requested_wait(response));
}

// From `Link: <ADDRESS>; rel="next"`, or "".
std::string next_page(const HttpResponse& response) {
  const std::string links = response.header("link");
  const size_t relation = links.find("rel=\"next\"");
  const size_t open = links.rfind('<', relation), close = links.find('>', open);
  if (relation == std::string::npos || close == std::string::npos) return "";
  return links.substr(open + 1, close - open - 1);
}

// Returns false unless the text is a page of a listing.
bool add_listed_paths(const std::string& text, std::set<std::string>& paths) {
  Json page;
  try {
    page = Json::parse(text, "listing");
  } catch (const InputError&) {
    return false;
  }
  if (page.array() == nullptr) return false;
  for (const Json& entry : *page.array()) {
    const std::string* path = member_at(entry, "path").string();
    if (path == nullptr) return false;
    paths.insert(*path);
  }
  return true;
}

void check_free_space(const RemoteFile& file, const PartialBlob& partial) {
  const fs::path folder = partial.contents().path().parent_path();
  std::error_code error;
  const uint64_t available = fs::space(folder, error).available;
  const int64_t needed = file.bytes.value_or(0) - partial.size();
  if (!error && std::cmp_greater(needed, available)) {
    throw InputError(
        "{}: downloading {} needs {}, and {} is free. Make room, or set HF_HOME to a larger disk.",
        folder.string(), quote(file.name), format_bytes(needed),
        format_bytes(static_cast<int64_t>(available)));
  }
}

bool is_downloaded(const RemoteFile& file, const fs::path& blob) {
  std::error_code absent;
  const auto bytes = static_cast<int64_t>(fs::file_size(blob, absent));
  return !absent && bytes == file.bytes.value_or(bytes);
}

}  // namespace

HubClient::HubClient(std::string id, const HubSettings& settings, Reporter& reporter)
    : id_(std::move(id)), settings_(settings), reporter_(reporter), http_(settings) {
  while (settings_.endpoint.ends_with('/')) settings_.endpoint.pop_back();
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  std::string url = fmt::format("{}/{}/resolve/{}", settings_.endpoint, id_, revision);
  for (const fs::path& segment : fs::path(name)) url += '/' + percent_encode(segment.string());
  return url;
}

void HubClient::refuse(const HttpResponse& response) const {
  throw_if_transient(response);
  const int64_t status = response.status;
  const char* advice = settings_.token.empty() ? "set HF_TOKEN, without HF_HUB_DISABLE_IMPLICIT_TOKEN"
                                               : "check that HF_TOKEN gives access to it";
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

bool HubClient::pause_to_retry(const NetworkError& error, int failures) const {
  const auto* busy = dynamic_cast<const ServerBusy*>(&error);
  const std::chrono::seconds wait = busy != nullptr ? busy->wait : std::chrono::seconds(0);
  if (failures > kMaxRetries || wait > kLongestWait) return false;
  if (wait.count() > 0) {
    reporter_.waiting(fmt::format("{} is busy ({}). Waiting {} s, as it asks.", settings_.endpoint,
                                  error.what(), wait.count()));
    std::this_thread::sleep_for(wait + settings_.retry_pause);
  } else if (failures > 0) {
    std::this_thread::sleep_for(settings_.retry_pause * (1 << std::min(failures - 1, 3)));
  }
  return true;
}

decltype(auto) HubClient::with_retries(const auto& request) {
  for (int failures = 1;; ++failures) {
    try {
      return request();
    } catch (const NetworkError& error) {
      // Without a network, a misspelt folder should be reported at once.
      if (!http_.has_connected() || !pause_to_retry(error, failures)) throw;
    }
  }
}

std::optional<RemoteFile> HubClient::look_up(const std::string& revision, const std::string& name) {
  // The Hub describes a large file in its redirect to the store that holds it.
  const HttpResponse response = http_.head(url_of(revision, name), [&](const HttpResponse& hop) {
    const bool leaves = !hop.redirect.starts_with(settings_.endpoint + '/');
    return hop.headers.contains("x-linked-size") || (leaves && hop.headers.contains("x-linked-etag"));
  });
  const bool pinned = is_commit(revision);
  if (response.status == 404 && response.header("x-error-code") == "EntryNotFound") return std::nullopt;
  if (response.status == 404 && pinned) {
    // Any proxy on the way may say 404, so the commit's list of files must confirm it.
    const auto& listed = list(revision, fs::path(name).parent_path());
    if (listed && !listed->empty() && !listed->contains(name)) return std::nullopt;
    throw HubUnavailable(
        "{} answered 404 for {} without showing that the model has no such file. If that lasts, check "
        "HF_ENDPOINT and any proxy, or download the model and name its folder.",
        settings_.endpoint, quote(name));
  }
  if (response.status != 200 && response.redirect.empty()) refuse(response);

  const auto either = [&](const std::string& first, const std::string& second) {
    return response.header(response.headers.contains(first) ? first : second);
  };
  RemoteFile file{.name = name,
                  .commit = pinned ? revision : response.header("x-repo-commit"),
                  .etag = unquoted(either("x-linked-etag", "etag")),
                  .bytes = parse_size(response.redirect.empty() ? either("x-linked-size", "content-length")
                                                                : response.header("x-linked-size"))};
  if (!is_commit(file.commit) || !is_blob_name(file.etag)) {
    throw HubUnavailable("{} gave no valid commit, ETag or both for {}. Check HF_ENDPOINT and any proxy.",
                         settings_.endpoint, quote(name));
  }
  return file;
}

std::optional<RemoteFile> HubClient::look_up_patiently(const std::string& revision, const std::string& name) {
  return with_retries([&] { return look_up(revision, name); });
}

const HubClient::Listing& HubClient::list(const std::string& commit, const std::string& folder) {
  const std::string url = fmt::format("{}/api/models/{}/tree/{}{}{}?recursive=false", settings_.endpoint, id_,
                                      commit, folder.empty() ? "" : "/", percent_encode(folder));
  if (!listings_.contains(url)) listings_.emplace(url, fetch_listing(url));
  return listings_.at(url);
}

const HubClient::Listing& HubClient::list_patiently(const std::string& commit, const std::string& folder) {
  return with_retries([&]() -> const Listing& { return list(commit, folder); });
}

HubClient::Listing HubClient::fetch_listing(std::string url) {
  std::set<std::string> paths;
  for (int page = 0; page < kMaxListingPages; ++page) {
    std::string text;
    const HttpResponse response = http_.get(url, 0, [&](int64_t /*offset*/, std::string_view piece) {
      text += piece;
      if (std::ssize(text) > Json::kMaxFileBytes) throw NetworkError("a list of files has no end");
    });
    throw_if_transient(response);
    if (page == 0 && response.header("x-error-code") == "EntryNotFound") return paths;
    if (response.status != 200 || !add_listed_paths(text, paths)) break;
    url = next_page(response);
    if (url.empty()) return paths;
    if (!url.starts_with(settings_.endpoint + '/')) break;
  }
  return std::nullopt;
}

void HubClient::download(const RemoteFile& file, const HubCache& cache) {
  const File lock = cache.lock_blob(file.etag, reporter_);
  if (cache.has(file.commit, file.name)) return;
  const fs::path blob = cache.blob(file.etag);
  if (!is_downloaded(file, blob)) {
    PartialBlob partial(blob);
    partial.take_over_leftovers(file.bytes.value_or(0));
    // What an earlier run left may be damaged, so a wrong hash earns one more try from the start.
    for (bool resumed = partial.size() > 0;; resumed = false) {
      complete(file, partial);
      if (matches_etag(partial.contents(), file.etag)) break;
      partial.clear();
      if (resumed) continue;
      throw Error("{}: {} arrived with the wrong checksum and was discarded. Run the command again.", id_,
                  quote(file.name));
    }
    // Where locks do not work, another process may have been faster, and may be reading its blob.
    is_downloaded(file, blob) ? partial.clear() : partial.publish();
  }
  cache.link(file.commit, file.name, file.etag);
}

void HubClient::complete(const RemoteFile& file, PartialBlob& partial) {
  check_free_space(file, partial);
  int failures = 0;
  for (int64_t furthest = partial.size(); partial.size() != file.bytes;) {
    try {
      return append_rest(file, partial);
    } catch (const NetworkError& error) {
      failures = partial.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, partial.size());
      if (!pause_to_retry(error, failures)) throw;
    }
  }
}

void HubClient::append_rest(const RemoteFile& file, PartialBlob& partial) {
  if (!file.bytes) partial.clear();  // without a size, a part cannot be told from the whole
  const std::string task = "downloading " + file.name;
  int64_t written = partial.size();
  const auto receive = [&](int64_t offset, std::string_view piece) {
    if (offset != written) partial.clear();  // the server started over
    written = offset + std::ssize(piece);
    if (file.bytes && written > *file.bytes) {
      partial.clear();
      throw Error("{}: the server sent more of {} than the {} bytes it announced.", id_, quote(file.name),
                  *file.bytes);
    }
    partial.append(piece);
    if (file.bytes && *file.bytes >= kProgressFromBytes) reporter_.progress(task, written, *file.bytes);
  };
  const HttpResponse response = http_.get(url_of(file.commit, file.name), written, receive);
  if (response.status != 200 && response.status != 206) refuse(response);
  if (file.bytes && written < *file.bytes)
    throw NetworkError("{} ended after {} of {} bytes", quote(file.name), written, *file.bytes);
}

}  // namespace strata::models
