#include "job/job.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "job/keys.h"
#include "job/phases.h"
#include "job/run_point.h"

namespace strata::job {
namespace {

bool is_set(const Job& job, std::string_view key) {
  return !find_job_key(key)->type.write(job).is_empty();
}

void require_one_of(const Job& job, const std::vector<std::string_view>& keys, std::string_view purpose) {
  if (std::ranges::any_of(keys, [&](std::string_view key) { return is_set(job, key); })) return;
  throw InputError("{}{}{} is missing. Set {} to {}.", job.file.string(), job.file.empty() ? "" : ": ",
                   list_of(keys), keys.size() == 1 ? "it" : "one", purpose);
}

// A job made in C++ has met no parser, so each value is read back from its own text.
void check_ranges(const Job& job) {
  Job scratch;
  for (const JobKey& key : job_keys()) {
    Setting value = key.type.write(job);
    if (const auto origin = job.origins.find(key.name); origin != job.origins.end())
      value.origin = origin->second;
    key.assign(value, {}, scratch);
  }
}

void check_alternatives(const Job& job) {
  for (const auto& group : alternative_keys()) {
    std::string_view chosen;
    for (const std::string_view key : group) {
      if (!is_set(job, key)) continue;
      if (!chosen.empty()) {
        throw InputError("{} contradicts {}. Keep one of {}.", job.locate(key), job.locate(chosen),
                         list_of(group));
      }
      chosen = key;
    }
  }
  if (!job.model.config.is_null() && !job.model.config_path.empty()) {
    throw InputError("model.config is given both inline and as a path. Keep one.");
  }
}

void check_offload(const Job& job) {
  // Each rank fills its tiers from its own free memory, so replicas would round different layers.
  if (job.offload.gradient_dtype != DType::f32 &&
      job.offload.gradients.value_or(Tier::device) == Tier::device) {
    throw InputError(
        "{} is bf16, which rounds only gradients that leave the device. Set offload.gradients to host or "
        "nvme.",
        job.locate("offload.gradient_dtype"));
  }
}

void check_data(const Job& job) {
  if (!job.data.train.empty() && !job.data.train_sources.empty())
    throw InputError("data.train is given both as a path and as a list. Keep one.");
  if (!job.data.eval.empty() && !job.data.eval_sets.empty())
    throw InputError("data.eval is given both as a path and as a list. Keep one.");
  const std::vector<Job::Data::Source>& sources = job.data.train_sources;
  if (!sources.empty() && std::ranges::all_of(sources, [](const auto& source) { return source.weight == 0; }))
    throw InputError("{} gives every source a weight of 0. Raise one.", job.locate("data.train"));
  if (job.data.eval_fraction == 0) return;
  if (job.data.has_eval())
    throw InputError("{} contradicts {}. Keep one.", job.locate("data.eval_fraction"),
                     job.locate("data.eval"));
  if (job.data.assistant_turns == AssistantTurns::separate) {
    throw InputError(
        "{} would put turns of one conversation on both sides, since data.assistant_turns is separate. Use "
        "data.eval.",
        job.locate("data.eval_fraction"));
  }
}

void check_training(const Job& job) {
  check_offload(job);
  check_phases(job);
  require_one_of(job, {"train.steps", "train.epochs", "train.tokens"}, "say how long to train");
  require_one_of(job, {"output"}, "the folder for this run's results");
  if (job.train.global_batch && job.train.micro_batch > job.train.global_batch) {
    throw InputError("{} is {}, more than the {} sequences of train.global_batch. Use auto, or at most {}.",
                     job.locate("train.micro_batch"), *job.train.micro_batch, *job.train.global_batch,
                     *job.train.global_batch);
  }
  if (job.optimizer.lr && job.optimizer.min_lr > job.optimizer.lr &&
      job.optimizer.schedule != RateSchedule::constant) {
    throw InputError(
        "{} is {}, above optimizer.lr, which is {}. Lower it: it is the rate that the decay ends at.",
        job.locate("optimizer.min_lr"), job.optimizer.min_lr, *job.optimizer.lr);
  }
  if (!job.optimizer.decay_steps.value_or(0).is_zero() && job.optimizer.schedule != RateSchedule::wsd) {
    throw InputError(
        "{} is {}, but only the wsd schedule uses it. Set optimizer.schedule to wsd, or use auto.",
        job.locate("optimizer.decay_steps"), to_text(*job.optimizer.decay_steps));
  }
  if (job.checkpoint.local_interval().is_on() && job.checkpoint.local_path.empty()) {
    throw InputError("{} is set, but there is no disk to save to. Set checkpoint.local_path, or use 0.",
                     job.locate("checkpoint.local_every"));
  }
  if (!job.train.eval_every.is_zero() && !job.data.has_held_out()) {
    throw InputError("{} is {}, but there is nothing to evaluate on. Set data.eval, or use 0.",
                     job.locate("train.eval_every"), to_text(job.train.eval_every));
  }
}

}  // namespace

std::string Job::locate(std::string_view key) const {
  const auto origin = origins.find(key);
  if (origin == origins.end() || origin->second.empty()) return std::string(key);
  return fmt::format("{}: {}", origin->second, key);
}

std::string Job::text_of(std::string_view key) const {
  return find_job_key(key)->text_in(*this);
}

void validate(const Job& job, JobUse use) {
  check_ranges(job);
  check_alternatives(job);
  require_one_of(job, {"model.from", "model.config"},
                 "a model folder or Hub id, or to a config for random weights");
  check_data(job);
  if (use == JobUse::evaluate && job.data.eval_fraction == 0) {
    require_one_of(job, {"data.eval"}, "the file, folder or glob to evaluate on");
  } else {
    require_one_of(job, {"data.train"}, "the file, folder or glob to train on");
  }
  if (use == JobUse::train) check_training(job);
}

std::string to_yaml(const Job& job) {
  std::string yaml;
  std::string_view section;
  for (const JobKey& key : job_keys()) {
    const Setting value = key.type.write(job);
    if (value.kind == Setting::Kind::null || (value.is_auto() && !value.is_quoted)) continue;
    if (key.section() != section) yaml += fmt::format("\n{}:\n", key.section());
    section = key.section();
    yaml += fmt::format("{}{}: {}\n", section.empty() ? "" : "  ", key.leaf(), to_flow_yaml(value));
  }
  return yaml;
}

Job::Lora with_defaults(Job::Lora lora) {
  if (!lora.from.empty()) return lora;
  const int64_t rank = lora.rank.value_or(Job::Lora::kDefaultRank);
  lora.rank = rank;
  lora.alpha = lora.alpha.value_or(2 * static_cast<double>(rank));
  return lora;
}

}  // namespace strata::job
