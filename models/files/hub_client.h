#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "core/error.h"
#include "core/reporter.h"
#include "models/files/http.h"
#include "models/files/hub.h"
#include "models/files/hub_cache.h"

namespace strata {

// The Hub did not give a file. The message says why, as a sentence that does not name the model.
class HubUnavailable : public Error {
 public:
  using Error::Error;
};

struct RemoteFile {
  std::string name;
  std::string commit;  // commit and etag are safe as file names
  std::string etag;
  int64_t bytes = 0;
};

// Downloads the files of one model into the cache.
class HubClient {
 public:
  HubClient(std::string id, const HubSettings& settings, Reporter& reporter);

  // Asks once. `revision` is a branch or a commit. Gives nothing if the model has no such file.
  std::optional<RemoteFile> look_up(const std::string& revision, const std::string& name);

  // The same, asking again after a failure of the network or the server.
  std::optional<RemoteFile> look_up_patiently(const std::string& revision, const std::string& name);

  // Goes on from an earlier attempt, checks size and hash, and only then gives the file its name.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  [[noreturn]] void refuse(const HttpResponse& response) const;
  void pause_after(int failures) const;
  void complete(const RemoteFile& file, const std::filesystem::path& partial);
  void append_rest(const RemoteFile& file, File& partial);

  std::string id_;
  HubSettings settings_;
  Reporter& reporter_;
  HttpClient http_;
};

}  // namespace strata
