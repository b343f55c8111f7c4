#include <unistd.h>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "data/prepared.h"
#include "engine/commands.h"
#include "engine/setup/defaults.h"
#include "job/paths.h"

namespace strata::engine {

void prepare_data(const Job& job, const std::filesystem::path& out, const Environment& environment,
                  Reporter& reporter) {
  validate(job, job::JobUse::show_data);
  const std::vector<Job::Data::Source> sources = training_sources(job);
  if (sources.size() > 1) {
    throw InputError(
        "{} has {} sources, and a prepared file holds one. Prepare each with data.train=PATH, and list the "
        "results.",
        job.locate("data.train"), sources.size());
  }
  if (out.empty() || path_exists(out))
    throw InputError("--out is {}, which {}. Choose another name, or remove it.", quote(out.string()),
                     out.empty() ? "names nothing" : "exists");
  if (const std::filesystem::path folder = job::absolute_path(out).parent_path();
      ::access(folder.c_str(), W_OK | X_OK) != 0)
    throw InputError("--out is {}, but {} is not a folder that can be written.", quote(out.string()),
                     quote(folder.string()));
  ModelInputs inputs(job, environment, reporter);
  Job without_phases = job;
  without_phases.data.phases.clear();
  Datasets datasets(without_phases, inputs, environment, reporter);
  settle_chat_template(job, job::JobUse::show_data, inputs, datasets, reporter);
  check_chat_template(job, datasets);
  const data::Dataset& dataset = datasets.train().front();
  write_prepared(dataset.store(), inputs.tokenizer(), out, reporter);
  reporter.fact("prepared", fmt::format("{} tokens in {}, in {}", format_count(dataset.token_count()),
                                        count_of(dataset.document_count(), "document"), out.string()));
}

}  // namespace strata::engine
