#include "engine/folder/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <tuple>

#include "core/shared_error.h"
#include "core/text.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A holder touches the file at each beat, and is taken for dead after a lease without one. If it was only
// frozen, it finds another name in the file, and stops.
constexpr auto kBeat = 1s, kLease = 10s;
constexpr auto kLockPoll = 100ms;
constexpr std::string_view kSignOff = " ended";

struct LockText {
  std::string text;
  ino_t inode = 0;
  int64_t touched_nanoseconds = 0;
  int error = 0;
};

// Opening a file is what makes NFS look at the server.
LockText read_lock(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {.error = errno};
  std::array<char, 256> bytes{};
  struct stat status {};
  const ssize_t count =
      ::fstat(descriptor, &status) == 0 ? ::read(descriptor, bytes.data(), bytes.size()) : -1;
  const int error = errno;
  ::close(descriptor);
  if (count < 0) return {.error = error};
  return {std::string(bytes.data(), count), status.st_ino,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

// Process ids mean the same wherever this does.
std::string process_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  return fmt::format("{}/{}", boot, fs::read_symlink("/proc/self/ns/pid", unknown).string());
}

// When the process began, which tells it from a later one with its id. Empty if it has ended.
std::string birth_of(const std::string& process) {
  constexpr int kFieldsToStartTime = 19;
  std::string line, state, field;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  fields >> state;
  for (int i = 0; i < kFieldsToStartTime; ++i) fields >> field;
  return state == "Z" || state == "X" ? "" : field;
}

bool holder_lives(const fs::path& path, const LockText& lock) {
  std::string space, process, birth;
  ino_t inode = 0;
  std::istringstream(lock.text) >> space >> process >> birth >> inode;
  if (lock.text.empty() || lock.text.ends_with(kSignOff) || inode != lock.inode)
    return false;  // or it is a copy
  if (space == process_space() && !birth.empty()) return birth_of(process) == birth;
  for (auto waited = 0ms; waited < kLease; waited += kLockPoll) {
    std::this_thread::sleep_for(kLockPoll);
    const LockText now = read_lock(path);
    if (now.error != 0 || now.text.ends_with(kSignOff)) return false;
    if (now.touched_nanoseconds != lock.touched_nanoseconds) return true;
  }
  return false;
}

// Exclusive creation is atomic on every shared file system. The mutex is held for a moment, so one that stays
// for a whole lease was left by a crash.
class CreationMutex {
 public:
  explicit CreationMutex(fs::path path) : path_(std::move(path)) {
    for (auto waited = 0ms;; waited += kLockPoll) {
      if (const int descriptor = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
          descriptor >= 0) {
        ::close(descriptor);
        return;
      }
      if (const int error = errno; error != EEXIST || waited > 2 * kLease)
        throw Error("{}: cannot write: {}.", path_.string(), std::generic_category().message(error));
      if (waited == kLease) ::unlink(path_.c_str());
      std::this_thread::sleep_for(kLockPoll);
    }
  }
  CreationMutex(const CreationMutex&) = delete;
  CreationMutex& operator=(const CreationMutex&) = delete;
  ~CreationMutex() { ::unlink(path_.c_str()); }

 private:
  fs::path path_;
};

std::string loss_of(const fs::path& folder) {
  return fmt::format(
      "The run folder {} has been removed, renamed or taken by another job, so this job stops, "
      "and writes nothing more there.",
      quote(folder.string()));
}

}  // namespace

// A passing fault, such as a lack of descriptors, is no sign that the folder has changed hands.
bool FolderClaim::is_held() const {
  const LockText lock = read_lock(folder / FolderLock::kName);
  if (lock.error != 0) return lock.error != ENOENT && lock.error != ENOTDIR && lock.error != ESTALE;
  return !token.empty() && lock.text.starts_with(token);
}

void FolderClaim::check() const {
  if (!is_held()) throw FolderLost("{}", loss_of(folder));
}

void FolderClaim::blame_if_lost(const std::function<void()>& work) const {
  try {
    work();
  } catch (const OnEveryRank&) {
    if (is_held()) throw;
    throw Shared<FolderLost>("{}", loss_of(folder));
  } catch (const std::exception&) {
    check();
    throw;
  }
}

FolderLock::FolderLock(const fs::path& folder) : claim_{folder}, path_(folder / kName) {
  if (!path_exists(path_)) return;
  is_busy_ = !try_flock() || holder_lives(path_, read_lock(path_));
  seen_ = read_lock(path_).text;
}

FolderLock::~FolderLock() {
  if (!heartbeat_.joinable()) return;
  heartbeat_ = {};
  // Without it, a job on another host only waits for a lease.
  if (claim_.is_held()) std::ignore = ::write(file_->descriptor(), kSignOff.data(), kSignOff.size());
}

// The kernel drops the lock when its holder ends, however it ends.
bool FolderLock::try_flock() {
  if (!file_) file_ = File::append_to(path_);
  return ::flock(file_->descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

FolderLock::Outcome FolderLock::acquire() {
  if (!try_flock()) return Outcome::busy;
  const CreationMutex mutex(claim_.folder / kMutexName);
  const LockText now = read_lock(path_);
  struct stat own {};
  ::fstat(file_->descriptor(), &own);
  if (now.text != seen_ || now.inode != own.st_ino)
    return now.text.empty() || now.text.ends_with(kSignOff) ? Outcome::used_meanwhile : Outcome::busy;

  claim_.token =
      fmt::format("{} {} {} {} {}", process_space(), ::getpid(), birth_of("self"), now.inode, random_name());
  fs::resize_file(path_, 0);
  file_->write(claim_.token);
  file_->sync();
  heartbeat_ = std::jthread([this](const std::stop_token& stop) { beat(stop); });
  return Outcome::acquired;
}

void FolderLock::beat(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stopped.wait_for(lock, stop, kBeat, [&] { return stop.stop_requested(); }) && claim_.is_held())
    ::futimens(file_->descriptor(), nullptr);
}

}  // namespace strata::engine
