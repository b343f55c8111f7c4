#include "planner/choice.h"

#include <algorithm>

#include "core/rank_group.h"

namespace strata::planner {
namespace {

// Numbers that rise evenly. A few of these hold the ranks and shares of any regular plan.
struct Series {
  int64_t first = 0, step = 0, count = 1;
};

std::vector<Series> series_of(const std::vector<int64_t>& numbers) {
  std::vector<Series> all;
  for (const int64_t number : numbers) {
    if (!all.empty() && all.back().count == 1) all.back().step = number - all.back().first;
    if (!all.empty() && all.back().first + all.back().count * all.back().step == number) {
      ++all.back().count;
    } else {
      all.push_back({number});
    }
  }
  return all;
}

std::vector<int64_t> numbers_in(const std::vector<Series>& all) {
  std::vector<int64_t> numbers;
  for (const auto& [first, step, count] : all) {
    for (int64_t i = 0; i < count; ++i) numbers.push_back(first + i * step);
  }
  return numbers;
}

}  // namespace

std::vector<int> Choice::workers_by_rank() const {
  std::vector<int> workers;
  for (const Stage& stage : stages) workers.insert(workers.end(), stage.workers.begin(), stage.workers.end());
  std::ranges::sort(workers);
  return workers;
}

int Choice::spared_blocks() const {
  int count = 0;
  for (const Stage& stage : stages) count += stage.spared.blocks;
  return count;
}

std::string Choice::to_bytes() const {
  std::vector<int64_t> numbers;
  for (const Stage& stage : stages) {
    numbers.insert(numbers.end(), {stage.layers, stage.tensor, std::ssize(stage.workers), stage.spared.blocks,
                                   static_cast<int>(stage.spared.recompute)});
    numbers.insert(numbers.end(), stage.workers.begin(), stage.workers.end());
    for (const auto* shares : {&stage.batch_shares, &stage.state_shares})
      numbers.insert(numbers.end(), shares->begin(), shares->end());
  }
  return pack(std::vector{settings}) + pack(series_of(numbers));
}

Choice Choice::from_bytes(std::string_view bytes) {
  Choice choice = {.settings = unpack<Settings>(bytes.substr(0, sizeof(Settings))).front()};
  const std::vector<int64_t> numbers = numbers_in(unpack<Series>(bytes.substr(sizeof(Settings))));
  for (auto next = numbers.begin(); next != numbers.end();) {
    const auto layers = static_cast<int>(next[0]), tensor = static_cast<int>(next[1]);
    const auto workers = next + 5, batch = workers + next[2], state = batch + next[2] / tensor;
    const Spared spared = {static_cast<int>(next[3]), static_cast<Recompute>(next[4])};
    next = state + next[2];
    choice.stages.push_back({layers, {workers, batch}, tensor, {batch, state}, {state, next}, spared});
  }
  return choice;
}

bool Given::allows(const Settings& settings) const {
  const auto holds = [](const auto& given, const auto& value) { return !given || *given == value; };
  return holds(expert, settings.expert) && holds(zero, settings.zero) &&
         holds(shard_group, settings.shard_group) && holds(virtual_stages, settings.virtual_stages) &&
         holds(sequence, settings.sequence) && holds(order, settings.order) &&
         holds(micro_batch, settings.micro_batch) && holds(recompute, settings.recompute) &&
         holds(wave, settings.wave);
}

}  // namespace strata::planner
