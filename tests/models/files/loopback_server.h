#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace strata {

// A small HTTP server on a free port of 127.0.0.1. It answers one request per connection.
class LoopbackServer {
 public:
  struct Request {
    std::string method;
    std::string path;
    std::map<std::string, std::string> headers;
  };
  struct Reply {
    int status = 200;
    std::map<std::string, std::string> headers;
    std::string body;
    size_t hang_up_after = std::string::npos;  // bytes of the body
    bool states_length = true;
  };

  explicit LoopbackServer(std::function<Reply(const Request&)> answer);
  ~LoopbackServer();

  const std::string& url() const { return url_; }
  std::vector<Request> take_requests();  // those since the last call

 private:
  void serve(int connection);

  std::function<Reply(const Request&)> answer_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace strata
