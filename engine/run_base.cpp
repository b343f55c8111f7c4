#include "engine/run_base.h"

#include <algorithm>

#include "core/file.h"
#include "core/text.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/setup/model_source.h"
#include "job/paths.h"
#include "models/build_model.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

// Each rank reads a share of the tensors.
std::string digest_together(const Model& model, const InitialWeights& weights, Ranks& ranks) {
  const std::string own =
      ranks.together([&] { return tensor_digests(model, weights.read, ranks.rank(), ranks.size()); });
  return digest_of_tensors(ranks.group().all_reduce(
      own, [](std::string lower, std::string_view higher) { return std::move(lower.append(higher)); }));
}

// Not links: `cp` and `save_pretrained` write into the files that they find.
void copy_model_files(const fs::path& from, const fs::path& to) {
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path name = entry.path().filename();
    if (name != "config.json" && name != models::kIndexName && name.extension() != ".safetensors") continue;
    std::error_code error;
    fs::copy_file(entry.path(), to / name, error);
    if (error) throw Error("{}: cannot write: {}.", (to / name).string(), error.message());
  }
}

}  // namespace

RunBase::RunBase(const Job& job, const ModelInputs& inputs, std::optional<InitialWeights> weights,
                 const checkpoint::Manifest* earlier, Ranks& ranks)
    : job_(job),
      inputs_(inputs),
      weights_(std::move(weights)),
      folder_(inputs.folder()),
      starts_over_(earlier == nullptr),
      name_(inputs.lasting_source()),
      rest_(job, inputs, earlier, ranks) {
  ranks.together([&] {
    if (ranks.is_first()) configs_ = inputs.serving_configs(job);
  });
  if (!weights_ || inputs.model().tuning.trains_all()) return;
  digest_ = weights_->digest.empty() ? digest_together(inputs.model(), *weights_, ranks) : weights_->digest;
  ranks.together([&] {
    const fs::path copy = job.output / kKeptBaseName;
    if (belongs_to_a_run(folder_) && path_exists(copy) && !KeptBase::in(copy)) {
      throw InputError("The run must keep a copy of {} in {}, which Strata did not write. Move that away.",
                       job.locate("model.from"), quote(copy.string()));
    }
    const std::string before =
        earlier != nullptr ? ModelIdentity::parse(earlier->identity.model).base_digest : "";
    if (before.empty() || before == digest_ || std::ranges::count(job.checkpoint.allow_changes, "model") > 0)
      return;
    throw InputError(
        "{} is {}, but the checkpoint of step {} is of another job, with other frozen weights. Put back "
        "those that the run started from, start a new run with output=FOLDER, or go on all the same with "
        "'checkpoint.allow_changes=[model]'.",
        job.locate("model.from"), quote(name_), earlier->progress.step);
  });
}

void RunBase::keep(Reporter& reporter) {
  rest_.keep();
  const fs::path kept = job_.output / kKeptBaseName;
  if (std::error_code absent; fs::equivalent(folder_, kept, absent)) return;
  if (digest_.empty() || !belongs_to_a_run(folder_)) {
    // One that an abandoned start left would stand for model.from at the next.
    if (starts_over_ && KeptBase::in(kept)) real_file_system().remove_all(kept);
    return;
  }
  if (checkpoint_named(folder_)) {
    write_copy(weights_.value().read);
  } else {
    publish_copy([&](const fs::path& copy) { copy_model_files(folder_, copy); });
  }
  reporter.fact("base", fmt::format("kept in {}, since the run that wrote it may replace it", name_));
  weights_ = open_stored_weights(name_, inputs_.model(), {}, reporter);
}

models::ReadParameter RunBase::frozen_weights(const models::ReadParameter& in_memory, Reporter& reporter) {
  const Model& model = inputs_.model();
  const auto values_of = [&](const InitialWeights& weights) {
    return as_computed_with(weights, model, thread_count(job_));
  };
  if (digest_.empty()) return values_of({inputs_.initial_weights(job_, weights_)});
  const auto open_again = [&] {
    Reporter silent;
    return open_stored_weights(job::absolute_path(folder_), inputs_.model(), {}, silent);
  };
  if (is_intact(open_again)) return values_of(open_again());

  const std::string original = name_;
  // A file that is open outlives being removed or replaced, but not being overwritten.
  const bool is_open = is_intact([&] { return weights_.value(); });
  // A copy holds floats, and so would be many times the size of a quantized base.
  if (model.largest_quantized() > 0) {
    const std::string loss = fmt::format(
        "{} has changed during the run. Put back the weights that it started from, which its results need.",
        original);
    reporter.notice(loss);
    if (is_open) return values_of(weights_.value());
    return [loss](const models::Parameter& /*parameter*/, int64_t /*first*/, std::span<float> /*values*/) {
      throw Error("{} Then write the whole model with 'strata ckpt export'.", loss);
    };
  }
  write_copy(is_open ? weights_.value().read : in_memory);
  reporter.notice(fmt::format("{} has changed during the run. The weights that it trained with are in {}.",
                              original, name_));
  digest_ = weights_digest(inputs_.model(), open_again().read);
  return values_of(open_again());
}

bool RunBase::is_intact(const std::function<InitialWeights()>& open) const {
  try {
    return weights_digest(inputs_.model(), open().read) == digest_;
  } catch (const Error&) {
    return false;
  }
}

void RunBase::write_copy(const models::ReadParameter& read) {
  const Model plain = models::tune_model(inputs_.model(), {});
  publish_copy([&](const fs::path& copy) {
    write_model(copy,
                {.config = configs_.model,
                 .parameters = plain.parameters(),
                 .dtype = DType::f32,
                 .carried = rest_.carried(),
                 .config_use = plain.config_use},
                read);
  });
}

void RunBase::publish_copy(const std::function<void(const fs::path& folder)>& write_weights) {
  FileSystem& files = real_file_system();
  const fs::path copy = job_.output / kKeptBaseName, partial = fs::path(copy) += ".partial";
  if (path_exists(copy) && !KeptBase::in(copy))
    throw Error("{}: Strata did not write it, and needs the name for a copy of the base model.",
                copy.string());
  files.remove_all(partial);
  files.make_folder(partial, FileSystem::Privacy::usual);
  // PEFT takes the stop tokens from the base, so this one has the adapter's.
  files.write_file(partial / "generation_config.json", configs_.generation.dump(2) + '\n');
  write_weights(partial);
  rest_.save_processor_files(partial);
  if (inputs_.tokenizer() != nullptr) inputs_.tokenizer()->save(partial);
  KeptBase::record(partial, job_, inputs_.unscaled().config, configs_.model);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial)) {
    if (entry.is_regular_file()) File::open(entry.path()).sync();
  }
  files.sync_folder(partial);
  files.remove_all(copy);
  files.rename(partial, copy);
  files.sync_folder(job_.output);
  folder_ = copy;
  name_ = job::absolute_path(copy);
}

}  // namespace strata::engine
