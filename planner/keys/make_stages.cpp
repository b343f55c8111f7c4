#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "planner/keys/make_layout.h"

namespace strata::planner {
namespace {

// `ranks` are those that the degree must divide too.
void check_tensor_degree(const std::string& key, int64_t degree, const Model& model, int64_t ranks) {
  const int64_t most = model.most_tensor_ranks();
  const std::string working = divisors_of(std::gcd(most, ranks));
  for (const auto& [name, count] : model.evenly_split) {
    if (count % degree == 0) continue;
    throw InputError(
        "{} is {}, which does not divide the model's {} {}. Use {}{}.", key, degree, count, name, working,
        ranks % most == 0
            ? ""
            : fmt::format(" on {}; other rank counts allow {}", count_of(ranks, "rank"), divisors_of(most)));
  }
  if (model.tuning.lora && model.width % degree != 0) {
    throw InputError("{} is {}, which does not divide the model's width of {}, as LoRA needs. Use {}.", key,
                     degree, model.width, divisors_of(std::gcd(std::gcd(most, ranks), model.width)));
  }
  if (ranks % degree != 0) {
    throw InputError("{} is {}, which does not divide the {}. Use {}, or a multiple of {} ranks.", key,
                     degree, count_of(ranks, "rank"), working, degree);
  }
}

// Ranks of a replica are neighbours, and so most likely on one host; then come the replicas of a stage.
std::vector<Job::Stage> even_stages(const Job& job, const Model& model, int64_t ranks) {
  const Job::Parallel& keys = job.parallel;
  const int64_t tensor = keys.tensor.value_or(1), pipeline = keys.pipeline.value_or(1);
  check_tensor_degree(job.locate("parallel.tensor"), tensor, model, ranks);
  if (ranks % (tensor * pipeline) != 0) {
    throw InputError("{} is {}, which does not divide the {}{}. Use {}, or a multiple of {} ranks.",
                     job.locate("parallel.pipeline"), pipeline, count_of(ranks, "rank"),
                     tensor > 1 ? fmt::format(" into stages of tensor degree {}", tensor) : "",
                     divisors_of(ranks / tensor, model.layers + 2), tensor * pipeline);
  }
  const int64_t data = ranks / (tensor * pipeline);
  if (keys.data.value_or(data) != data) {
    throw InputError(
        "{} is {}, so with tensor {} and pipeline {} the job needs {}, and it has {}. Use {}, or start it "
        "with mpirun -np {}.",
        job.locate("parallel.data"), *keys.data, tensor, pipeline,
        count_of(*keys.data * tensor * pipeline, "rank"), ranks, data, *keys.data * tensor * pipeline);
  }
  std::vector<Job::Stage> stages(pipeline, {.ranks = std::vector<int64_t>(data * tensor), .tensor = tensor});
  for (int64_t stage = 0; stage < pipeline; ++stage)
    std::iota(stages[stage].ranks.begin(), stages[stage].ranks.end(), stage * data * tensor);
  return stages;
}

void check_listed_ranks(const Job& job, int64_t ranks) {
  const std::string key = job.locate("parallel.stages");
  std::vector<int64_t> listed;
  for (const Job::Stage& stage : job.parallel.stages)
    listed.insert(listed.end(), stage.ranks.begin(), stage.ranks.end());
  std::sort(listed.begin(), listed.end());
  if (const auto twice = std::adjacent_find(listed.begin(), listed.end()); twice != listed.end())
    throw InputError("{} names rank {} twice. A rank belongs to one stage.", key, *twice);
  if (std::ssize(listed) != ranks) {
    throw InputError("{} names {}, but the job has {}. Name each of 0 to {}, or start it with mpirun -np {}.",
                     key, count_of(std::ssize(listed), "rank"), ranks, ranks - 1, listed.size());
  }
  if (listed.back() >= ranks)
    throw InputError("{} names rank {}, but the job's ranks are 0 to {}.", key, listed.back(), ranks - 1);
}

void check_listed_stages(const Job& job, const Model& model) {
  const Job::Parallel& keys = job.parallel;
  const auto check_shorthand = [&](std::string_view key, Auto<int64_t> given, int64_t implied) {
    if (given.value_or(implied) == implied) return;
    throw InputError("{} is {}, which contradicts {}. Remove it, or use auto.", job.locate(key), *given,
                     job.locate("parallel.stages"));
  };
  check_shorthand("parallel.pipeline", keys.pipeline, std::ssize(keys.stages));
  for (size_t number = 0; number < keys.stages.size(); ++number) {
    const Job::Stage& stage = keys.stages[number];
    check_tensor_degree(fmt::format("{}[{}].tensor", job.locate("parallel.stages"), number), stage.tensor,
                        model, std::ssize(stage.ranks));
    check_shorthand("parallel.tensor", keys.tensor, stage.tensor);
    check_shorthand("parallel.data", keys.data, std::ssize(stage.ranks) / stage.tensor);
  }
}

// In lowest terms; even if none are given.
std::vector<int64_t> whole_shares(const std::string& key, const std::vector<double>& ratios, int64_t count,
                                  std::string_view holder) {
  if (ratios.empty()) return std::vector<int64_t>(count, 1);
  if (std::ssize(ratios) != count) {
    throw InputError("{} has {}, but the stage has {}. Give one for each.", key,
                     count_of(std::ssize(ratios), "share"), count_of(count, holder));
  }
  std::vector<int64_t> shares;
  int64_t divisor = 0;
  for (const double ratio : ratios)
    divisor = std::gcd(divisor, shares.emplace_back(std::llround(ratio / Job::Stage::kLeastShare)));
  if (divisor == 0) throw InputError("{} are all 0. Give at least one {} a share.", key, holder);
  for (int64_t& share : shares) share /= divisor;
  return shares;
}

void check_state_shares(const std::string& key, const Stage& stage) {
  const int period = stage.shard_group * stage.tensor;
  for (size_t i = period; i < stage.state_shares.size(); ++i) {
    if (stage.state_shares[i] == stage.state_shares[i - period]) continue;
    throw InputError("{} must repeat after every {}, since each such group holds a copy of the state. {}",
                     key, count_of(period, "rank"),
                     stage.shard_group == 1 ? "Use parallel.zero=1, 2 or 3, and parallel.shard_group=auto."
                                            : "Change them, or parallel.shard_group.");
  }
  for (int index = 0; index < stage.tensor; ++index) {
    int64_t sum = 0;
    for (int i = index; i < period; i += stage.tensor) sum += stage.state_shares[i];
    if (sum == 0)
      throw InputError(
          "{} leave no rank to hold the state of rank {}'s part of the tensors. Give it a share.", key,
          stage.ranks[index]);
  }
}

// The key counts ranks, and a Stage replicas.
int replicas_in_shard_group(const Job& job, const Stage& stage, size_t number) {
  const auto ranks = static_cast<int64_t>(stage.ranks.size());
  const int64_t given = job.parallel.shard_group.value_or(ranks);
  if (given == 0 || given >= ranks) return stage.replicas();
  if (given > 1 && (given % stage.tensor != 0 || ranks % given != 0)) {
    throw InputError(
        "{} is {}, which does not cut the {} ranks{} into equal groups of whole replicas. Use {}.",
        job.locate("parallel.shard_group"), given, ranks,
        job.parallel.stages.empty() ? " of a stage" : fmt::format(" of stage {}", number),
        divisors_of(stage.replicas(), INT64_MAX, stage.tensor));
  }
  return static_cast<int>(divide_up(given, stage.tensor));
}

Stage make_stage(const Job& job, const Job::Stage& given, size_t number, bool shards) {
  const std::string key = fmt::format("{}[{}]", job.locate("parallel.stages"), number);
  Stage stage = {.ranks = {given.ranks.begin(), given.ranks.end()}, .tensor = static_cast<int>(given.tensor)};
  stage.batch_shares = whole_shares(key + ".batch_shares", given.batch_shares, stage.replicas(), "replica");
  stage.state_shares =
      whole_shares(key + ".state_shares", given.state_shares, std::ssize(stage.ranks), "rank");
  if (shards) stage.shard_group = replicas_in_shard_group(job, stage, number);
  check_state_shares(key + ".state_shares", stage);
  return stage;
}

}  // namespace

std::string divisors_of(int64_t number, int64_t most, int64_t unit) {
  std::vector<std::string> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(std::to_string(divisor * unit));
  }
  return list_of(divisors);
}

std::vector<Stage> make_stages(const Job& job, const Model& model, int ranks, bool shards) {
  std::vector<Job::Stage> given = job.parallel.stages;
  if (given.empty()) {
    given = even_stages(job, model, ranks);
  } else {
    check_listed_ranks(job, ranks);
    check_listed_stages(job, model);
  }
  std::vector<Stage> stages;
  stages.reserve(given.size());
  for (size_t number = 0; number < given.size(); ++number)
    stages.push_back(make_stage(job, given[number], number, shards));
  divide_experts(job, model, stages);
  return stages;
}

}  // namespace strata::planner
