#include "engine/checkpoints/resume.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "checkpoint/folder.h"
#include "core/text.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/optimizers/optimizer.h"

namespace strata::engine {
namespace {

using checkpoint::Identity;
using checkpoint::Level;
using checkpoint::Manifest;

constexpr std::pair<std::string_view, std::string Identity::*> kIdentities[] = {
    {"model", &Identity::model}, {"tokenizer", &Identity::tokenizer}, {"data", &Identity::data}};

std::string name_of_checkpoint(const Manifest& manifest) {
  return fmt::format("The checkpoint of step {}", manifest.progress.step);
}

// With fewer trained tensors, going on would drop what was learnt. With more, some would have no state.
void check_same_trained(const Manifest& saved, const Model& model) {
  const auto refuse = [&](std::string_view difference) {
    throw InputError(
        "{} {}. Undo the change to model.lora or model.freeze, or start a new run with output=FOLDER, and "
        "from "
        "this checkpoint with model.from=CHECKPOINT too.",
        name_of_checkpoint(saved), difference);
  };
  const bool was_tuned = saved.find_file(kTuningName) != nullptr;
  if (!was_tuned && model.tuning.trains_all()) return;
  std::set<std::string> trained;
  for (const models::Parameter& parameter : model.saved_parameters()) trained.insert(parameter.name);
  for (const checkpoint::SavedTensor& tensor : saved.tensors) {
    if (!trained.contains(tensor.name))
      refuse(fmt::format("has trained {}, which this job freezes or lacks", quote(tensor.name)));
  }
  const checkpoint::TensorIndex index(saved);
  for (const std::string& name : trained) {
    if (index.find(name, checkpoint::kWeights) == nullptr)
      refuse(fmt::format("has not trained {}, which this job trains", quote(name)));
  }
}

}  // namespace

Resume::Resume(const Job& job, const checkpoint::Storage& storage, Ranks& ranks) : job_(job), ranks_(ranks) {
  const Job::Checkpoint::Resume& wish = job.checkpoint.resume;
  if (wish.never) {
    ranks.together([&] {
      if (!ranks.is_first() || checkpoint::list_steps(*storage.files, storage.home(Level::run)).empty())
        return;
      throw InputError(
          "{} is never, but {} holds checkpoints, which starting over would lose. Choose another folder with "
          "output=FOLDER, or remove this one.",
          job.locate("checkpoint.resume"), quote(job.output.string()));
    });
    return;
  }
  search_.emplace(storage, ranks.group(), ranks.reporter());
  if (!wish.from.empty()) choose_named(storage);
}

// The same command, run again, goes on from what it has saved itself.
void Resume::choose_named(const checkpoint::Storage& storage) {
  const Manifest* own = nullptr;
  try {
    own = search_->current();
  } catch (const checkpoint::NoneUsable&) {
    own = nullptr;
  }
  const std::string name = job_.text_of("checkpoint.resume");
  if (own != nullptr && own->value_of("checkpoint.resume") == name) {
    return ranks_.reporter().notice(fmt::format(
        "The run has saved step {} since it went on from {}, so it goes on from its own. To go back again, "
        "use a new output=FOLDER.",
        own->progress.step, quote(job_.checkpoint.resume.from.string())));
  }
  // The run's own folder stands for all its levels.
  const auto is_named = [&](const std::filesystem::path& folder) {
    std::error_code absent;
    return std::filesystem::equivalent(job_.checkpoint.resume.from, folder, absent);
  };
  if (ranks_.of_first(
          own != nullptr && (is_named(job_.output) || is_named(storage.home(Level::run))) ? 1 : 0) == 1)
    return;

  const std::string own_id = own != nullptr ? own->run_id : "";
  const int64_t own_step = own != nullptr ? own->progress.step : 0;
  search_.emplace(storage, job_.checkpoint.resume.from, ranks_.group(), ranks_.reporter());
  const std::string& id = search_->current()->run_id;
  continues_run_ = id == storage.run_id || (own != nullptr && id == own_id);
  if (const int64_t step = search_->current()->progress.step; continues_run_ && step < own_step)
    ranks_.reporter().notice(fmt::format("The run goes back from step {} to step {}.", own_step, step));
  if (own == nullptr || continues_run_) return;
  throw Shared<InputError>(
      "{} is {}, but {} holds checkpoints of another run. Choose another folder with output=FOLDER, or use "
      "checkpoint.resume=auto.",
      job_.locate("checkpoint.resume"), quote(job_.checkpoint.resume.from.string()),
      quote(job_.output.string()));
}

void Resume::check(const Identity& identity, const Model& model) {
  const Manifest* saved = manifest();
  if (saved == nullptr) return;
  const std::vector<std::string>& allowed = job_.checkpoint.allow_changes;
  std::vector<std::string_view> changed;
  std::string lines;
  for (const auto& [name, member] : kIdentities) {
    if (saved->identity.*member == identity.*member) continue;
    changed.push_back(name);
    if (std::count(allowed.begin(), allowed.end(), name) > 0) continue;
    lines += fmt::format("  {}: was {}, and is now {}\n", name, quote(saved->identity.*member),
                         quote(identity.*member));
  }
  ranks_.together([&] {
    check_same_trained(*saved, model);
    const OptimizerState state = make_optimizer(job_.optimizer)->state();
    std::vector<models::Parameter> parameters = model.saved_parameters();
    check_tensors(*saved, parameters, {checkpoint::kWeights}, name_of_checkpoint(*saved));
    std::erase_if(parameters, [](const models::Parameter& each) { return each.follows_loads; });
    std::vector<std::string_view> kinds;
    kinds.reserve(state.tensors.size());
    for (const OptimizerState::Tensor& tensor : state.tensors) kinds.push_back(tensor.name);
    check_tensors(*saved, parameters, kinds, name_of_checkpoint(*saved));
    if (lines.empty()) return;
    throw InputError(
        "{} is of another job:\n{}Undo the change, start a new run with output=FOLDER, or go on all the same "
        "with 'checkpoint.allow_changes=[{}]'.",
        name_of_checkpoint(*saved), lines, fmt::join(changed, ","));
  });
}

void Resume::restore(Engine& engine, const std::function<void()>& on_fallback) {
  const auto read = [&](checkpoint::Reader& reader) {
    if (ranks_.is_first()) {
      for (const checkpoint::StoredFile* file : attachments_in(reader.manifest())) reader.verify(*file);
    }
    engine.restore(reader);
  };
  for (;; on_fallback()) {
    const auto start = std::chrono::steady_clock::now();
    if (!search_->load(read)) continue;
    engine.spread_restored(ranks_.group());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    ranks_.reporter().fact(
        "resumed", fmt::format("after step {}, from {}: {} in {:.3f} s", manifest()->progress.step,
                               search_->describe(), format_bytes(manifest()->bytes()), taken.count()));
    return;
  }
}

Json::Array Resume::mention_changes(const Identity& identity,
                                    const std::vector<checkpoint::SavedSetting>& settings) {
  const Manifest& saved = *manifest();
  Reporter& reporter = ranks_.reporter();
  Json::Array changes;
  if (saved.ranks != ranks_.size())
    reporter.fact("changed", fmt::format("ranks: from {} to {}", saved.ranks, ranks_.size()));
  for (const checkpoint::SavedSetting& now : settings) {
    const checkpoint::SavedSetting* before = saved.find_setting(now.key);
    if (before == nullptr || before->value == now.value) continue;
    if (now.key == "parallel.expert_order") {  // which has thousands of numbers
      reporter.fact("changed", now.key);
      continue;
    }
    reporter.fact("changed", fmt::format("{}: from {} to {}", now.key, before->value, now.value));
    changes.emplace_back(Json::Object{{"key", now.key}, {"from", before->value}, {"to", now.value}});
  }
  for (const auto& [name, member] : kIdentities) {
    if (saved.identity.*member == identity.*member) continue;
    reporter.notice(fmt::format("The {} differs from the checkpoint's, as checkpoint.allow_changes allows.{}",
                                name,
                                name == "data" ? " A source whose tokens are the same goes on where it was, "
                                                 "and any other is read from its start."
                                               : ""));
  }
  return changes;
}

}  // namespace strata::engine
