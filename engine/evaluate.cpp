#include <fmt/core.h>

#include "engine/commands.h"
#include "engine/setup/agreement.h"
#include "engine/setup/prepared_job.h"

namespace strata {

Evaluation evaluate(const Job& job, const Environment& environment, Reporter& reporter) {
  Ranks ranks(environment.world, reporter);
  ranks.together([&] { validate(job, JobUse::evaluate); });
  agree_on_job(ranks, job);
  const ModelInputs inputs = ranks.together([&] { return ModelInputs(job, environment, ranks.reporter()); });
  const std::filesystem::path trained = job.output / "model";
  std::error_code missing;
  if (!job.output.empty() && std::filesystem::exists(trained, missing) &&
      !std::filesystem::equivalent(trained, inputs.folder(), missing)) {
    reporter.notice(fmt::format("This is the model before training. For the trained one, add model.from={}",
                                trained.string()));
  }

  const PreparedJob prepared(job, Purpose::evaluate, inputs, environment, ranks);
  const std::unique_ptr<Samples> held_out = prepared.open_samples(Samples::Part::eval);
  reporter.fact("held out", held_out->describe());
  const std::unique_ptr<Engine> engine = prepared.start(prepared.open_weights());
  Evaluation evaluation;
  ranks.set_activity("the evaluation");
  ranks.or_end_all([&] { evaluation = evaluate_on(*engine, *held_out, job.train.global_batch); });
  return evaluation;
}

}  // namespace strata
