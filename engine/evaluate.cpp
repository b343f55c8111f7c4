#include <fmt/core.h>

#include <cmath>

#include "checkpoint/folder.h"
#include "core/file.h"
#include "engine/commands.h"
#include "engine/setup/agreement.h"
#include "engine/setup/defaults.h"
#include "engine/setup/prepared_job.h"
#include "engine/training_loop.h"

namespace strata::engine {
namespace {

// The job's own results are easily mistaken for what is evaluated.
void mention_training(const Job& job, const ModelInputs& inputs, Reporter& reporter) {
  if (job.output.empty() || path_exists(inputs.folder() / checkpoint::kManifestName)) return;
  const std::filesystem::path model = job.output / "model", adapter = job.output / "adapter";
  std::error_code missing;
  if (std::filesystem::equivalent(model, inputs.folder(), missing)) return;
  if (job.model.lora && std::filesystem::equivalent(adapter, job.model.lora->from, missing)) return;
  std::string key;
  if (job.model.lora && path_exists(adapter)) {
    key = "model.lora.from=" + adapter.string();
  } else if (path_exists(model) || !checkpoint::checkpoints_at(real_file_system(), job.output).empty()) {
    key = fmt::format("model.from={}{}{}", (path_exists(model) ? model : job.output).string(),
                      job.model.lora ? " model.lora=off" : "",
                      job.model.quantize == job::Quantize::nf4 ? " model.quantize=auto" : "");
  }
  if (!key.empty()) reporter.notice("This is not the model that the job trained. For that, add " + key);
}

}  // namespace

Evaluation evaluate(Job job, const Environment& environment, Reporter& reporter) {
  Ranks ranks(environment.world, reporter);
  ranks.together([&] {
    validate(job, job::JobUse::evaluate);
    const std::filesystem::path& named = job.checkpoint.resume.from;
    if (!named.empty())
      job.model = {.from = checkpoint::newest_at(real_file_system(), named),
                   .tokenizer = job.model.tokenizer};
  });
  agree_on_job(ranks, job);
  ModelInputs inputs =
      ranks.together([&] { return ModelInputs(job, environment, ranks.reporter(), {}, Purpose::evaluate); });
  ranks.together([&] { mention_training(job, inputs, ranks.reporter()); });

  SettledJob settled(job, job::JobUse::evaluate, inputs, environment, ranks);
  const PreparedJob prepared(settled.job, Purpose::evaluate, inputs, environment, ranks);
  const std::vector<HeldOutSet> held_out = settled.open_held_out(settled.job, ranks);
  describe(held_out, reporter);
  const std::unique_ptr<Engine> engine = prepared.start(prepared.open_weights());
  Evaluation evaluation;
  ranks.set_activity("the evaluation");
  ranks.or_end_all([&] { evaluation = evaluate_on(*engine, prepared, held_out, ranks.group()).value(); });
  if (!std::isfinite(evaluation.loss))
    throw Shared<Error>("The held-out loss is {}, so the model has diverged, or its weights are damaged.",
                        evaluation.loss);
  return evaluation;
}

}  // namespace strata::engine
