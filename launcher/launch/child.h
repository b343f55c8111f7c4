#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace strata::launcher::launch {

// A process in a session of its own, so that the terminal's signals pass it by. SIGTERM is blocked in it,
// since mpirun would answer that by killing its ranks while they save. It gets SIGHUP if this process dies.
class Child {
 public:
  static constexpr int kCannotStart = 127;  // as a status

  // No shell reads the arguments. The first is the program, which is looked for in PATH.
  explicit Child(const std::vector<std::string>& arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();  // kills it, if it runs

  // Waits up to a twentieth of a second, and gives what it has written to standard error.
  std::string read();

  // Once it has ended: as a shell gives it, so 128 + N after signal N.
  std::optional<int> status();

  void signal(int number) const;

 private:
  pid_t id_ = -1;
  int errors_ = -1;
  std::optional<int> status_;
};

// While it lives, this process inherits its children's orphans. It kills those at its end, but none that this
// process had before.
class Orphans {
 public:
  Orphans();
  Orphans(const Orphans&) = delete;
  Orphans& operator=(const Orphans&) = delete;
  ~Orphans();

  // Clears away those that have ended by themselves.
  void reap() const;

 private:
  std::vector<pid_t> strangers_;
};

}  // namespace strata::launcher::launch
