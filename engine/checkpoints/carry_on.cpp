#include <algorithm>
#include <cmath>

#include "engine/checkpoints/resume.h"
#include "engine/run_length.h"
#include "engine/setup/agreement.h"
#include "job/keys.h"
#include "job/yaml.h"

namespace strata::engine {
namespace {

// The job, with the checkpoint's values for the keys that decide its steps.
Job as_it_was(Job job, const checkpoint::Manifest& saved) {
  for (const job::JobKey& key : job::job_keys()) {
    if (key.section() != "data" && key.name != "seed" && key.name != "train.global_batch" &&
        key.name != "optimizer.warmup_steps")
      continue;
    key.assign(job::parse_yaml(saved.value_of(key.name).value_or("auto"), "the checkpoint"), {}, job);
  }
  return job;
}

// For files that have moved since.
Job with_paths_of(const Job& job, Job earlier) {
  const std::vector<Job::Data::Source> now = training_sources(job);
  earlier.data.train_sources = training_sources(earlier);
  for (size_t i = 0; i < std::min(now.size(), earlier.data.train_sources.size()); ++i)
    earlier.data.train_sources[i].path = now[i].path;
  earlier.data.eval = job.data.eval;
  earlier.data.eval_sets = job.data.eval_sets;
  earlier.data.chat_template = job.data.chat_template;
  return earlier;
}

// What format 1 did not count follows from the steps being all alike.
void complete_format_1(checkpoint::Progress& done, const Job& earlier, const Samples& data) {
  done.format_1_pace = true;
  done.tokens =
      std::llround(static_cast<double>(done.sequences) * format_1_tokens_per_sequence(earlier, data));
  const double epochs = data.order().epochs(done.data_position);
  const auto mark_of = [&](int64_t steps) -> checkpoint::Mark {
    const double share = static_cast<double>(steps) / static_cast<double>(std::max<int64_t>(done.step, 1));
    return {steps, std::llround(share * static_cast<double>(done.tokens)), share * epochs};
  };
  done.before = mark_of(done.step - 1);
  done.warm = mark_of(std::min(done.step, static_cast<int64_t>(earlier.optimizer.warmup_steps.amount)));
}

}  // namespace

checkpoint::DataOrder order_of(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                               const Samples& data, const ModelInputs& inputs,
                               const Environment& environment) {
  if (saved.format > 1) return saved.order;
  if (has_same_data) return data.order().from_the_start();
  const Job earlier = as_it_was(job, saved);
  for (const Job& guess : {earlier, with_paths_of(job, earlier)}) {
    try {
      Reporter silent;
      Datasets datasets(guess, inputs, environment, silent);
      const Samples samples(guess, Samples::Part::train, datasets, silent);
      if (saved.identity.data.starts_with("tokens " + short_digest(samples.fingerprint())))
        return samples.order().from_the_start();
    } catch (const InputError&) {
      continue;
    }
  }
  return {};
}

checkpoint::Progress progress_from(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                                   const Samples& data) {
  checkpoint::Progress done = saved.progress;
  if (saved.format > 1 && !done.format_1_pace) return done;
  const Job earlier = as_it_was(job, saved);
  if (saved.format == 1) complete_format_1(done, earlier, data);
  // Its rates are counted in steps, so they hold only while the steps stay alike.
  if (!has_same_data || job.train.batch_ramp || earlier.train.global_batch != job.train.global_batch)
    done.format_1_pace = false;
  return done;
}

}  // namespace strata::engine
