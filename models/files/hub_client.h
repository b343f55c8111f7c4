#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "core/error.h"
#include "core/reporter.h"
#include "models/files/http.h"
#include "models/files/hub.h"
#include "models/files/hub_cache.h"

namespace strata::models {

// The Hub did not give a file. The message says why, as a sentence that does not name the model.
class HubUnavailable : public Error {
 public:
  using Error::Error;
};

// The server is overloaded, or limits the rate of requests.
struct ServerBusy : NetworkError {
  ServerBusy(int64_t http_status, std::chrono::seconds asked)
      : NetworkError("HTTP status {}", http_status), status(http_status), wait(asked) {}

  int64_t status;
  std::chrono::seconds wait;  // that it asks for, or 0
};

struct RemoteFile {
  std::string name;
  std::string commit;  // commit and etag are safe as file names
  std::string etag;
  std::optional<int64_t> bytes;  // a proxy may not tell
};

// Downloads the files of one model into the cache.
class HubClient {
 public:
  // Paths from the model's root. Nothing if the server gives no lists, as some mirrors do not.
  using Listing = std::optional<std::set<std::string>>;

  HubClient(std::string id, const HubSettings& settings, Reporter& reporter);

  // Asks once. `revision` is a branch or a commit. Gives nothing if the model has no such file.
  std::optional<RemoteFile> look_up(const std::string& revision, const std::string& name);

  // The same, asking again after a failure of the network or the server.
  std::optional<RemoteFile> look_up_patiently(const std::string& revision, const std::string& name);

  // What lies in a folder of the commit. It is empty if there is no such folder.
  const Listing& list_patiently(const std::string& commit, const std::string& folder);

  // Goes on from an earlier attempt, checks size and hash, and only then gives the file its name.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  [[noreturn]] void refuse(const HttpResponse& response) const;
  bool pause_to_retry(const NetworkError& error, int failures) const;  // false: give up
  decltype(auto) with_retries(const auto& request);                    // gives its result
  const Listing& list(const std::string& commit, const std::string& folder);
  Listing fetch_listing(std::string url);
  void complete(const RemoteFile& file, PartialBlob& partial);
  void append_rest(const RemoteFile& file, PartialBlob& partial);

  std::string id_;
  HubSettings settings_;
  Reporter& reporter_;
  HttpClient http_;
  std::map<std::string, Listing> listings_;  // by address
};

}  // namespace strata::models
