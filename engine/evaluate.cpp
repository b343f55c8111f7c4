#include <fmt/core.h>

#include "engine/commands.h"
#include "engine/setup/prepared_job.h"

namespace strata {

Evaluation evaluate(const Job& job, const Environment& environment, Reporter& reporter) {
  validate(job, JobUse::evaluate);
  const ModelInputs inputs(job, environment, reporter);
  const std::filesystem::path trained = job.output / "model";
  std::error_code missing;
  if (!job.output.empty() && std::filesystem::exists(trained, missing) &&
      !std::filesystem::equivalent(trained, inputs.folder(), missing)) {
    reporter.notice(fmt::format("This is the model before training. For the trained one, add model.from={}",
                                trained.string()));
  }

  const PreparedJob prepared(job, Purpose::evaluate, inputs, environment, reporter);
  Samples held_out(prepared.job(), Samples::Part::eval, inputs, environment, reporter);
  reporter.fact("held out", held_out.describe());
  return evaluate_on(*prepared.start(inputs.open_weights(reporter)), held_out, job.train.global_batch);
}

}  // namespace strata
