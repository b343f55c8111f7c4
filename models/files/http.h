#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "core/error.h"
#include "models/files/hub.h"

namespace strata::models {

// No complete answer came. Asking again may help.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  int64_t status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // an absolute address, or empty
  std::chrono::seconds retry_after{0};

  std::string header(const std::string& name) const;  // empty if absent
};

// Requests through libcurl. The token goes to the endpoint's scheme, host and port, and to no other.
class HttpClient {
 public:
  // Takes each piece of a successful body, with its place in the whole file. It may throw.
  using Receive = std::function<void(int64_t offset, std::string_view piece)>;

  // Whether a redirect is the answer, and is not to be followed.
  using IsFinal = std::function<bool(const HttpResponse& redirect)>;

  explicit HttpClient(const HubSettings& settings);

  HttpResponse head(const std::string& url, const IsFinal& is_final) {
    return follow(url, 0, nullptr, is_final);
  }

  // Asks for the bytes from `first` on. A server may ignore that and start from 0.
  HttpResponse get(const std::string& url, int64_t first, const Receive& receive) {
    return follow(url, first, &receive, nullptr);
  }

  // Whether any request so far has reached a server.
  bool has_connected() const { return has_connected_; }

 private:
  HttpResponse follow(std::string url, int64_t first, const Receive* receive, const IsFinal& is_final);
  HttpResponse request(const std::string& url, int64_t first, const Receive* receive);

  HubSettings settings_;
  std::string endpoint_origin_;
  std::unique_ptr<void, void (*)(void*)> handle_;  // keeps connections open between requests
  bool has_connected_ = false;
};

// One segment of an address's path.
std::string percent_encode(std::string_view text);

}  // namespace strata::models
