#include "launcher/launch/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "core/error.h"

namespace strata::launcher::launch {
namespace {

constexpr int kLookMilliseconds = 50;

// A process in an uninterruptible wait cannot be killed, and is not waited for beyond this many looks.
constexpr int kMostLooks = 200;

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    std::ifstream file(entry->path() / "stat");
    std::string line;
    if (std::isdigit(entry->path().filename().native().front()) == 0 || !std::getline(file, line)) continue;
    // "ID (NAME) STATE PARENT ...", where the name may hold anything.
    const size_t parent = line.rfind(')') + 4;
    if (parent < line.size() && std::stoi(line.substr(parent)) == ::getpid())
      children.push_back(std::stoi(line));
  }
  return children;
}

}  // namespace

Child::Child(const std::vector<std::string>& arguments) {
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  int ends[2] = {-1, -1};
  if (::pipe2(ends, O_CLOEXEC) == 0) id_ = ::fork();
  if (id_ < 0) throw Error("Cannot start {}: {}.", arguments.front(), std::generic_category().message(errno));
  if (id_ == 0) {
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGHUP);
    std::signal(SIGHUP, SIG_DFL);
    sigset_t held;
    ::sigemptyset(&held);
    ::sigaddset(&held, SIGTERM);
    ::sigprocmask(SIG_BLOCK, &held, nullptr);
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::dup2(ends[1], STDERR_FILENO);
    ::execvp(words.front(), words.data());
    ::_exit(kCannotStart);
  }
  ::close(ends[1]);
  errors_ = ends[0];
}

Child::~Child() {
  if (!status_ && ::kill(id_, SIGKILL) == 0) ::waitpid(id_, nullptr, 0);
  ::close(errors_);
}

std::string Child::read() {
  pollfd request = {.fd = errors_, .events = POLLIN};
  if (::poll(&request, 1, kLookMilliseconds) <= 0) return "";
  std::string text(size_t{1} << 16, '\0');
  text.resize(std::max<ssize_t>(::read(errors_, text.data(), text.size()), 0));
  if (text.empty()) ::usleep(1000);  // it has closed its end, and is about to exit
  return text;
}

std::optional<int> Child::status() {
  if (int status = 0; !status_ && ::waitpid(id_, &status, WNOHANG) == id_)
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return status_;
}

void Child::signal(int number) const {
  if (!status_) ::kill(id_, number);
}

Orphans::Orphans() : strangers_(own_children()) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

// A Child leads its session, and is waited for by its owner.
void Orphans::reap() const {
  if (siginfo_t ended = {}; ::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid == 0)
    return;
  for (const pid_t id : own_children()) {
    if (::getsid(id) != id && std::ranges::count(strangers_, id) == 0) ::waitpid(id, nullptr, WNOHANG);
  }
}

Orphans::~Orphans() {
  for (int look = 0; look < kMostLooks; ++look) {
    std::vector<pid_t> orphans = own_children();
    std::erase_if(orphans, [&](pid_t id) { return std::ranges::count(strangers_, id) > 0; });
    if (orphans.empty()) break;
    for (const pid_t id : orphans) ::kill(id, SIGKILL);
    ::poll(nullptr, 0, kLookMilliseconds);
    for (const pid_t id : orphans) ::waitpid(id, nullptr, WNOHANG);
  }
  ::prctl(PR_SET_CHILD_SUBREAPER, 0);
}

}  // namespace strata::launcher::launch
