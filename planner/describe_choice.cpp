#include "planner/describe_choice.h"

#include <fmt/format.h>
#include <algorithm>

namespace strata::planner {

std::string describe_cards(const std::vector<int>& places, const std::vector<Worker>& workers) {
  std::vector<std::pair<std::string, int>> kinds;
  for (const int place : places) {
    const std::string& name = workers[place].card->name;
    const auto found = std::ranges::find(kinds, name, &std::pair<std::string, int>::first);
    ++(found == kinds.end() ? kinds.emplace_back(name, 0) : *found).second;
  }
  std::string text;
  for (const auto& [name, count] : kinds)
    text += fmt::format("{}{} {}", text.empty() ? "" : " + ", count,
                        name.find(',') == std::string::npos ? name : "(" + name + ")");
  return text;
}

std::string describe(const Choice& choice, const Problem& problem) {
  Job job = problem.job_for(choice);
  const Job::Parallel& keys = job.parallel;
  const Settings& settings = choice.settings;
  const auto stages = std::ssize(choice.stages);
  std::string text = describe_cards(choice.workers_by_rank(), problem.workers);
  if (!keys.stages.empty()) {
    text += stages == 1 ? ", uneven shares" : fmt::format(", {} uneven stages", stages);
  } else if (choice.workers_by_rank().size() > 1 && settings.order != Order::round_robin) {
    text += fmt::format(", data {} x tensor {} x pipeline {}", *keys.data, *keys.tensor, *keys.pipeline);
  }
  if (settings.expert > 1) text += fmt::format(", experts over {}", settings.expert);
  if (settings.zero > 0) text += fmt::format(", ZeRO-{}", settings.zero);
  if (settings.shard_group > 1) text += fmt::format(" over {}", settings.shard_group);
  const auto has_replicas = [](const Choice::Stage& stage) {
    return std::ssize(stage.workers) > stage.tensor;
  };
  if (keys.transport != Transport::fp32 && std::ranges::any_of(choice.stages, has_replicas))
    text += fmt::format(", {} transport", name_of(keys.transport));
  const bool has_waves = settings.order == Order::layer_major || settings.order == Order::round_robin;
  if (stages > 1 || has_waves) text += ", " + job.text_of("parallel.schedule");
  if (settings.order == Order::interleaved && stages > 1)
    text += fmt::format(" x {}", settings.virtual_stages);
  if (has_waves) text += fmt::format(" in waves of {}", settings.wave);
  if (settings.offloads()) text += ", offloaded";
  job.offload.recompute = settings.recompute;  // which stays open where blocks are spared
  text += fmt::format(", micro-batch {}", settings.micro_batch);
  text += ", recompute " + job.text_of("offload.recompute");
  if (const int spared = choice.spared_blocks(); spared > 0)
    text += fmt::format(" in {} of {} layers", problem.layers - spared, problem.layers);
  return text;
}

}  // namespace strata::planner
