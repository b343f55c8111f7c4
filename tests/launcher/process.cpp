#include "tests/launcher/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/error.h"

namespace strata {
namespace {

std::vector<char*> to_pointers(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = const_cast<char*>(words[i].c_str());
  return pointers;
}

}  // namespace

Process::Process(const Options& options) {
  const std::filesystem::path out = streams_.write("out", ""), err = streams_.write("err", "");
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(
      &actions, STDOUT_FILENO, (options.out.empty() ? out : options.out).c_str(), O_WRONLY | O_NOCTTY, 0);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY, 0);
  ::posix_spawn_file_actions_addchdir_np(&actions, options.folder.c_str());
  const int error =
      ::posix_spawn(&id_, options.arguments.front().c_str(), &actions, nullptr,
                    to_pointers(options.arguments).data(), to_pointers(options.variables).data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw Error("{}: cannot start: error {}.", options.arguments.front(), error);
}

Process::~Process() {
  if (id_ > 0 && ::kill(id_, SIGKILL) == 0) ::waitpid(id_, nullptr, 0);
}

bool Process::has_ended() const {
  siginfo_t ended{};
  ::waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT);
  return ended.si_pid != 0;
}

bool Process::prints(std::string_view text) const {
  for (;; ::usleep(10'000)) {
    const bool ended = has_ended();
    if (contents_of(streams_.path() / "out").find(text) != std::string::npos) return true;
    if (ended) return false;
  }
}

Outcome Process::wait() {
  int status = 0;
  STRATA_CHECK(id_ > 0 && ::waitpid(id_, &status, 0) == id_);
  id_ = -1;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          contents_of(streams_.path() / "out"), contents_of(streams_.path() / "err")};
}

Outcome Process::kill() {
  STRATA_CHECK(id_ > 0);
  ::kill(id_, SIGKILL);
  return wait();
}

}  // namespace strata
