#include "engine/setup/earlier_plan.h"

#include <algorithm>

#include "job/keys.h"
#include "job/yaml.h"

namespace strata::engine {
namespace {

constexpr std::string_view kKeysOfStep[] = {"device", "data.sequence_length", "train.global_batch",
                                            "train.precision"};

bool is_chosen(const job::JobKey& key) {
  return key.section() == "parallel" || key.name == "train.micro_batch";
}

}  // namespace

std::optional<Job> with_earlier_plan(Job job, const checkpoint::Manifest& checkpoint) {
  for (const job::JobKey& key : job::job_keys()) {
    const job::Setting now = key.type.write(job);
    const checkpoint::SavedSetting* before = checkpoint.find_setting(key.name);
    if (!is_chosen(key) || before == nullptr || before->value == job::to_flow_yaml(now)) continue;
    if (before->was_auto && (now.is_auto() || key.name == "parallel.stages")) {
      if (!key.type.read(job::parse_yaml(before->value, "the checkpoint"), {}, job)) return std::nullopt;
    } else if (now.is_auto()) {
      return std::nullopt;
    }
  }
  return job;
}

bool has_same_plan(const Job& resolved, const checkpoint::Manifest& checkpoint) {
  return std::ranges::all_of(job::job_keys(), [&](const job::JobKey& key) {
    if (!is_chosen(key) && std::ranges::count(kKeysOfStep, key.name) == 0) return true;
    const checkpoint::SavedSetting* before = checkpoint.find_setting(key.name);
    return before != nullptr && before->value == job::to_flow_yaml(key.type.write(resolved));
  });
}

}  // namespace strata::engine
