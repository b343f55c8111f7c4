#include "tests/models/files/loopback_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <sstream>
#include <utility>

#include "core/error.h"

namespace strata {

LoopbackServer::LoopbackServer(std::function<Reply(const Request&)> answer)
    : answer_(std::move(answer)), listener_(::socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  STRATA_CHECK(::bind(listener_, generic, length) == 0 && ::listen(listener_, 16) == 0 &&
               ::getsockname(listener_, generic, &length) == 0);
  url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = ::accept(listener_, nullptr, nullptr)) >= 0; ::close(connection)) {
      serve(connection);
    }
  });
}

LoopbackServer::~LoopbackServer() {
  ::shutdown(listener_, SHUT_RDWR);  // makes accept fail
  thread_.join();
  ::close(listener_);
}

std::vector<LoopbackServer::Request> LoopbackServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void LoopbackServer::serve(int connection) {
  std::string text;
  for (char letter = 0; !text.ends_with("\r\n\r\n"); text += letter) {
    if (::recv(connection, &letter, 1, 0) != 1) return;
  }
  std::erase(text, '\r');
  std::istringstream lines(text);
  Request request;
  lines >> request.method >> request.path;
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos) request.headers[line.substr(0, colon)] = line.substr(colon + 2);
  }

  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  const Reply reply = answer_(request);
  text = fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\n", reply.status);
  if (reply.states_length) text += fmt::format("Content-Length: {}\r\n", reply.body.size());
  for (const auto& [name, value] : reply.headers) text += fmt::format("{}: {}\r\n", name, value);
  text += "\r\n";
  if (request.method != "HEAD") text += reply.body.substr(0, reply.hang_up_after);
  ::send(connection, text.data(), text.size(), MSG_NOSIGNAL);
}

}  // namespace strata
