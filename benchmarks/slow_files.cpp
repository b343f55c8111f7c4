// Holds up each of a process's file operations by 1 ms, in every second pair of training steps. So slowed and
// plain steps are neighbours, and a machine's changes of speed cancel. Load it with LD_PRELOAD.

#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <string_view>
#include <thread>

namespace {

std::atomic<int> steps = 0;  // that have written their lines of metrics

template <typename Result, typename... Arguments>
Result slowly(const char* name, Arguments... arguments) {
  if (steps / 2 % 2 == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// All the calls on files that strace shows in a step. They have other names here than in the library, whose
// headers declare them too.
extern "C" {

int slow_open(const char* path, int flags, mode_t mode) __asm__("open");
int slow_open(const char* path, int flags, mode_t mode) {
  return slowly<int>("open", path, flags, mode);
}

int slow_close(int file) __asm__("close");
int slow_close(int file) {
  return slowly<int>("close", file);
}

int slow_stat(const char* path, void* status) __asm__("stat");
int slow_stat(const char* path, void* status) {
  return slowly<int>("stat", path, status);
}

int slow_fstat(int file, void* status) __asm__("fstat");
int slow_fstat(int file, void* status) {
  return slowly<int>("fstat", file, status);
}

int slow_rename(const char* from, const char* to) __asm__("rename");
int slow_rename(const char* from, const char* to) {
  return slowly<int>("rename", from, to);
}

ssize_t slow_read(int file, void* into, size_t bytes) __asm__("read");
ssize_t slow_read(int file, void* into, size_t bytes) {
  return slowly<ssize_t>("read", file, into, bytes);
}

ssize_t slow_pread(int file, void* into, size_t bytes, off_t offset) __asm__("pread");
ssize_t slow_pread(int file, void* into, size_t bytes, off_t offset) {
  return slowly<ssize_t>("pread", file, into, bytes, offset);
}

ssize_t slow_write(int file, const char* from, size_t bytes) __asm__("write");
ssize_t slow_write(int file, const char* from, size_t bytes) {
  if (std::string_view(from, bytes).starts_with("{\"step\":")) ++steps;
  return slowly<ssize_t>("write", file, from, bytes);
}
}
