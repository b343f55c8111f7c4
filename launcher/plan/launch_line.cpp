#include "launcher/plan/launch_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "job/scalars.h"

namespace strata::launcher {
namespace {

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./+").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (text.starts_with('-')) return shell_word("./" + text);
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace

std::string launch_line(const planner::Choice& choice, const std::vector<planner::Worker>& workers,
                        const std::filesystem::path& job_file, const std::string& program) {
  std::map<int, std::vector<planner::Worker>> nodes;
  for (const int place : choice.workers_by_rank()) nodes[workers[place].node].push_back(workers[place]);
  const bool has_hosts = workers.back().node > 0;

  // mpirun starts each run of ranks with its own command.
  struct Run {
    std::string command;
    int ranks = 0;
    std::vector<std::pair<std::string, size_t>> hosts;  // with all their ranks, those of other runs too
  };
  std::vector<Run> runs;
  for (const auto& [node, used] : nodes) {
    const std::string host = used.front().host_name();
    std::vector<int> locals;
    for (const planner::Worker& worker : used) locals.push_back(worker.local);
    for (const planner::Worker& worker : used) {
      std::string command = shell_word(program) + " train " + shell_word(job_file.string());
      if (worker.card->is_cpu()) {
        command += fmt::format(" threads={}", worker.card->threads);
        if (worker.card->memory_bytes > 0)
          command += " memory.device=" + job::print_bytes(worker.card->memory_bytes);
      } else if (locals.back() >= std::ssize(locals)) {
        command = fmt::format("env CUDA_VISIBLE_DEVICES={} {}", fmt::join(locals, ","), command);
      }
      if (runs.empty() || runs.back().command != command) runs.push_back({command});
      Run& run = runs.back();
      if (run.hosts.empty() || run.hosts.back().first != host) run.hosts.emplace_back(host, used.size());
      ++run.ranks;
    }
  }
  if (!has_hosts && runs.size() == 1 && runs.front().ranks == 1) return runs.front().command;

  std::string line = "mpirun --bind-to none";
  for (const Run& run : runs) {
    line += fmt::format("{} -np {}", &run == &runs.front() ? "" : " :", run.ranks);
    for (const auto& [host, count] : run.hosts) {
      if (has_hosts)
        line += fmt::format("{}{}:{}", host == run.hosts.front().first ? " --host " : ",", host, count);
    }
    line += " " + run.command;
  }
  return line;
}

}  // namespace strata::launcher
