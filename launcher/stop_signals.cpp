#include "launcher/stop_signals.h"

#include <csignal>

namespace strata::launcher {
namespace {

engine::StopSignal& stop_signal() {
  static constinit engine::StopSignal request;
  return request;
}

void note_signal(int number) {
  engine::StopSignal& request = stop_signal();
  const int earlier = request.number.exchange(number);
  if (number == SIGUSR1 || (request.is_heard && (number != SIGINT || earlier != SIGINT))) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

engine::StopSignal& catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGUSR1, SIGTERM, SIGINT}) ::sigaction(number, &action, nullptr);
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) ::sigaction(SIGHUP, &action, nullptr);
  sigset_t held;  // by `strata launch`, in mpirun
  ::sigemptyset(&held);
  ::sigaddset(&held, SIGTERM);
  ::pthread_sigmask(SIG_UNBLOCK, &held, nullptr);
  return stop_signal();
}

}  // namespace strata::launcher
