#include "planner/refusal.h"

#include <fmt/format.h>
#include <algorithm>
#include <utility>

#include "core/text.h"
#include "models/build_model.h"
#include "planner/describe_choice.h"
#include "planner/first_fit.h"

namespace strata::planner {
namespace {

// A change says whether it made a difference.
using Change = std::pair<std::string_view, bool (*)(Job&)>;

template <typename T>
bool release(Auto<T>& key) {
  return std::exchange(key, {}).has_value();
}

constexpr Change kReleases[] = {
    {"offload.recompute=auto", [](Job& job) { return release(job.offload.recompute); }},
    {"train.micro_batch=auto", [](Job& job) { return release(job.train.micro_batch); }},
    {"parallel.wave=auto", [](Job& job) { return release(job.parallel.wave); }},
    {"offload.optimizer=auto", [](Job& job) { return release(job.offload.optimizer); }},
    {"offload.gradients=auto",
     [](Job& job) { return job.offload.gradient_dtype == DType::f32 && release(job.offload.gradients); }},
    {"offload.parameters=auto", [](Job& job) { return release(job.offload.parameters); }},
    {"offload.activations=auto", [](Job& job) { return release(job.offload.activations); }}};

constexpr int64_t kShortestSequence = 128;  // that is worth suggesting

// As KEY=VALUE, or empty. Gives up the job's own settings, one by one and then all, and only then changes
// what it learns.
std::string smaller_job(const Problem& problem, const Choice& choice, const Survey& survey) {
  const auto fits = [&](const Job& job) {
    try {
      const Problem changed = problem.with(job);
      const Choice found = first_fit(changed, choice);
      return !survey.lacks_device(changed, concessions(changed, found).back()) &&
             give_way(changed, found, survey);
    } catch (const InputError&) {
      return false;  // the job's other keys rule that change out
    }
  };
  Job released = problem.job;
  std::string keys;
  for (const auto& [key, change] : kReleases) {
    if (Job job = problem.job; change(job) && fits(job)) return std::string(key);
    if (change(released)) keys += fmt::format("{} ", key);
  }
  if (!keys.empty() && fits(released)) return keys.substr(0, keys.size() - 1);
  if (problem.purpose == Purpose::predict) return "";

  // `auto` follows the machine's size, and not what is free on it.
  Job single = problem.job;
  single.train.micro_batch = 1;
  if (choice.settings.micro_batch > 1 && fits(single)) return "train.micro_batch=1";

  // Fewer tokens do not help where even the fewest do not fit.
  const auto fits_length = [&](int64_t length) {
    released.data.sequence_length = length;
    return fits(released);
  };
  if (problem.sequence_length < 2 * kShortestSequence || !fits_length(kShortestSequence)) return "";
  int64_t length = problem.sequence_length / 2;
  while (length > kShortestSequence && !fits_length(length)) length /= 2;
  return fmt::format("{}data.sequence_length={}", keys, std::max(length, kShortestSequence));
}

// The least change with which the disk is enough, as a sentence, or empty.
std::string smaller_on_disk(const Problem& problem, const Choice& choice, const Survey& survey) {
  const auto is_enough = [&](const Job& job, const OptimizerState& state) {
    const Problem changed({job, problem.model, state, problem.purpose, problem.is_started}, problem.cluster);
    return survey.usage(changed, choice, Survey::Extent::state).fits();
  };
  Job fewer = problem.job;
  fewer.checkpoint.keep = 1;
  Job unmerged = problem.job;
  unmerged.export_.merge = false;
  if (problem.model.tuning.lora && is_enough(unmerged, problem.optimizer))
    return "The disk is enough with export.merge=false, which writes only the adapter.";
  if (is_enough(fewer, problem.optimizer)) return "The disk is enough with checkpoint.keep=1.";
  for (const auto& [name, moments] : {std::pair("bf16", DType::bf16), {"int8", DType::dynamic8}}) {
    const OptimizerState narrow = adamw_state(moments);
    if (is_enough(problem.job, narrow))
      return fmt::format("The disk is enough with optimizer.state={}.", name);
    if (is_enough(fewer, narrow))
      return fmt::format("The disk is enough with checkpoint.keep=1 optimizer.state={}.", name);
  }
  return "";
}

// As KEY=VALUE: the least budgets that would do. Empty if the machines themselves are too small.
std::string larger_budgets(const std::vector<Usage>& usages) {
  std::vector<std::string> keys;
  for (const int tier : {kOnDevice, kOnHost}) {
    int64_t most = 0;
    for (const Usage& usage : usages) {
      if (usage.needed[tier] > usage.limits.machine[tier]) return "";
      if (usage.needed[tier] > usage.limits.allowed[tier]) most = std::max(most, usage.needed[tier]);
    }
    if (tier == kOnHost) most += most / 64;  // a process is not the same size twice
    if (most > 0)
      keys.push_back(fmt::format("memory.{}={}MiB", name_of(static_cast<Tier>(tier)), divide_up(most, kMiB)));
  }
  return fmt::to_string(fmt::join(keys, " "));
}

// Of the whole model: its weights, and the gradients and the optimizer's state of those that are trained.
int64_t state_bytes_of(const Model& model, const OptimizerState& optimizer, DType dtype) {
  double bytes = 0;
  for (const models::ParameterGroup& group : model.groups) {
    const GroupCost cost = group.cost();
    bytes += cost.size_in(dtype) * mean_size_of(dtype);
    if (!group.frozen())
      bytes += static_cast<double>(cost.elements) * (sizeof(float) + optimizer.bytes(dtype, cost.spec));
  }
  return static_cast<int64_t>(bytes);
}

// The formats that `auto` never chooses, with what each saves. Empty if none saves a twentieth.
std::string offer_fewer_bits(const Problem& problem) {
  if (problem.purpose != Purpose::train) return "";
  const int64_t now = state_bytes_of(problem.model, problem.optimizer, problem.dtype);
  std::string offers;
  const auto offer = [&](std::string_view keys, const Model& model, const OptimizerState& optimizer) {
    const int64_t saved = now - state_bytes_of(model, optimizer, problem.dtype);
    if (saved > now / 20) offers += fmt::format("\n  {} saves {}", keys, format_bytes(saved));
  };
  offer("optimizer.state=int8", problem.model, adamw_state(DType::dynamic8));
  offer("optimizer.state=bf16", problem.model, adamw_state(DType::bf16));
  models::Tuning tuning = problem.model.tuning;
  const bool adds_lora = tuning.trains_all();
  if (adds_lora) tuning.lora = {.rank = Job::Lora::kDefaultRank, .alpha = 1};
  tuning.nf4 = true;
  offer(fmt::format("{}model.quantize=nf4{}", adds_lora ? "model.lora=true " : "",
                    problem.fp8_products ? " train.precision=bf16" : ""),
        models::tune_model(problem.model, tuning), problem.optimizer);
  if (offers.empty()) return "";
  return fmt::format(
      "\nFewer bits change the results. Of {} of weights, gradients and optimizer state in all tiers:{}",
      format_bytes(now), offers);
}

// Over all ranks and tiers.
int64_t excess_bytes(const std::vector<Usage>& usages) {
  int64_t bytes = 0;
  for (const Usage& usage : usages) {
    for (const int tier : {kOnDevice, kOnHost})
      bytes += std::max<int64_t>(usage.needed[tier] - usage.limits.allowed[tier], 0);
  }
  return bytes;
}

}  // namespace

void refuse(const Problem& problem, const Choice& choice, const Survey& survey) {
  const MemoryLimits limits = survey.limits(problem, choice);
  const std::vector<Choice> all = concessions(problem, choice);
  // Building a large model's programs takes seconds, and this none.
  if (Usage of_state = survey.usage(problem, all.back(), Survey::Extent::state);
      of_state.is_short_of(Tier::nvme)) {
    of_state.needed[kOnDevice] = of_state.needed[kOnHost] = 0;  // which state alone does not show
    refuse(problem, all.back(), of_state, smaller_on_disk(problem, all.back(), survey));
  }

  // The last keeps least in its arenas. But its program has actions for each chunk of each micro-batch, and
  // can outweigh all that offloading saves.
  const Choice* nearest = nullptr;
  std::vector<TierBytes> least;
  for (auto each = all.rbegin(); each != all.rend(); ++each) {
    std::vector<TierBytes> footprints = survey.footprints(problem, *each, Survey::Extent::with_scratch);
    if (nearest != nullptr &&
        excess_bytes(limits.all_usages(footprints)) >= excess_bytes(limits.all_usages(least)))
      continue;
    nearest = &*each;
    least = std::move(footprints);
    const auto lacks_host = [](const Usage& usage) { return usage.is_short_of(Tier::host); };
    if (std::ranges::none_of(limits.all_usages(least), lacks_host)) break;
  }
  std::vector<std::string> remedies = {smaller_job(problem, choice, survey),
                                       larger_budgets(limits.all_usages(least))};
  std::erase(remedies, "");
  refuse(problem, *nearest, survey.usage(problem, *nearest, least, Survey::Extent::with_scratch),
         remedies.empty() ? "" : fmt::format("It fits with {}.", fmt::join(remedies, ", or with ")));
}

void refuse(const Problem& problem, const Choice& choice, const Usage& usage, std::string advice) {
  const Job& job = problem.job;
  const bool lacks_disk = usage.is_short_of(Tier::nvme);
  if (lacks_disk) {
    std::vector<std::string> folders;
    folders.reserve(job.offload.nvme_paths.size());
    for (const std::filesystem::path& folder : job.offload.nvme_paths)
      folders.push_back(quote(folder.string()));
    if (folders.empty())
      folders = {problem.is_started && problem.purpose == Purpose::train ? quote(job.output.string())
                                                                         : "its folder"};
    advice += fmt::format("{}Make room in {}, or name a larger disk in offload.nvme_paths.",
                          advice.empty() ? "" : " ", fmt::join(folders, ", "));
  }
  if (advice.empty())
    advice = usage.limits.machine[kOnDisk] == 0
                 ? "Use a smaller model, model.lora, more memory or cards, or a disk to offload to."
                 : "Use a smaller model, more memory, or more ranks with parallel.tensor.";

  const Plan plan = problem.draft(choice).plan;
  if (const int64_t held = problem.held_bytes({plan, usage.rank}); held > 0)
    advice = fmt::format("That counts {} for checkpoint.memory_every. {}", format_bytes(held), advice);
  std::string table = usage.table(job);
  if (problem.workers.size() > 1)
    table = fmt::format("For rank {} on {}, with all ranks of that host:\n{}", usage.rank,
                        problem.workers_of(choice)[usage.rank].host_name(), table);
  throw DoesNotFit("The job does not fit {}. The nearest plan is {}.\n{}{}{}",
                   lacks_disk ? "on disk" : "in memory", describe(choice, problem), table, advice,
                   offer_fewer_bits(problem));
}

}  // namespace strata::planner
