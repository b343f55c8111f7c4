#include "launcher/launch/mpirun.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstring>
#include <list>

#include "core/error.h"
#include "launcher/launch/child.h"
#include "launcher/launch/signs.h"

namespace strata::launcher::launch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kProbesAtOnce = 32;

// Ranks on other hosts start from ssh's environment. Only names go on the command line, so no token shows
// there.
std::vector<std::string> exported_variables() {
  constexpr std::string_view kStarts[] = {
      "PATH=", "LD_LIBRARY_PATH=", "XDG_CACHE_HOME=", "STRATA_", "HF_", "NCCL_", "UCX_", "FI_", "OMP_"};
  std::vector<std::string> words = {"-x", fmt::format("{}=1", kHeartbeatVariable)};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (std::ranges::any_of(kStarts, [&](std::string_view start) { return variable.starts_with(start); }))
      words.insert(words.end(), {"-x", std::string(variable.substr(0, variable.find('=')))});
  }
  return words;
}

// -1 if it is not there.
int number_after(std::string_view text, std::string_view words) {
  int number = -1;
  if (const size_t at = text.rfind(words); at != std::string_view::npos)
    std::from_chars(text.begin() + at + words.size(), text.end(), number);
  return number;
}

}  // namespace

// Ranks share out their host's cores themselves. By default mpirun would wait two seconds before it kills the
// survivors of a failure, which can save nothing. Each host is an application of its own, which fixes its
// ranks.
std::vector<std::string> mpirun_command(const std::vector<Host>& hosts,
                                        const std::vector<std::string>& program) {
  std::vector<std::string> words = {
      "mpirun", "--bind-to", "none", "--oversubscribe", "--mca", "odls_base_sigkill_timeout", "0"};
  if (::geteuid() == 0) words.emplace_back("--allow-run-as-root");
  const std::vector<std::string> variables = exported_variables();
  for (const Host& host : hosts) {
    if (&host != &hosts.front()) words.emplace_back(":");
    if (!host.name.empty())
      words.insert(words.end(), {"--host", fmt::format("{}:{}", host.name, host.slots)});
    words.insert(words.end(), {"-np", std::to_string(host.slots)});
    words.insert(words.end(), variables.begin(), variables.end());
    words.insert(words.end(), program.begin(), program.end());
  }
  return words;
}

std::vector<std::string> find_unreachable(const std::vector<Host>& hosts, double seconds) {
  const Orphans orphans;
  std::vector<std::string> unreachable;
  for (size_t first = 0; first < hosts.size(); first += kProbesAtOnce) {
    std::list<Child> probes;
    for (size_t i = first; i < std::min(hosts.size(), first + kProbesAtOnce); ++i)
      probes.emplace_back(mpirun_command({{hosts[i].name, 1}}, {"true"}));
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    size_t index = first;
    for (Child& probe : probes) {
      while (!probe.status() && Clock::now() < deadline) probe.read();
      if (probe.status() != 0 && probe.status() != Child::kCannotStart)
        unreachable.push_back(hosts[index].name);
      ++index;
    }
  }
  return unreachable;
}

void check_mpirun(double seconds) {
  const Orphans orphans;
  Child probe(mpirun_command({{"", 1}}, {"true"}));
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  while (!probe.status() && Clock::now() < deadline) probe.read();
  if (const int status = probe.status().value_or(0); status != 0) {
    throw InputError(
        "The mpirun in PATH cannot start a program on this host with Open MPI's options, and ends with "
        "status {}. Put first in PATH the mpirun of the Open MPI that Strata runs with; MPICH's and Intel's "
        "do not do.",
        status);
  }
}

Failure read_failure(const std::string& errors, int status) {
  // Open MPI 5 wraps its messages, so a line may end between any two words.
  std::string unwrapped = errors;
  std::ranges::replace(unwrapped, '\n', ' ');
  const int rank = number_after(unwrapped, "noticed that process rank "),
            signal = number_after(unwrapped, "exited on signal ");
  if (rank >= 0 && signal > 0)
    return {fmt::format("Rank {} was ended by signal {} ({}).", rank, signal, ::strsignal(signal)), rank};
  if (const size_t at = errors.rfind("error: ");
      at != std::string::npos && (at == 0 || errors[at - 1] == '\n')) {
    const std::string line = errors.substr(at + 7, errors.find('\n', at) - at - 7);
    return {line, line.starts_with("rank ") ? number_after(line.substr(0, line.find(" on ")), "rank ") : -1};
  }
  return {fmt::format("mpirun ended with status {}, as it does when it loses a host.", status)};
}

}  // namespace strata::launcher::launch
