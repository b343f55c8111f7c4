#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "engine/commands.h"
#include "engine/job/run_folder.h"
#include "engine/run/collect_weights.h"
#include "engine/run/optimizer.h"
#include "engine/run/tracer.h"
#include "engine/setup/agreement.h"
#include "engine/setup/prepared_job.h"

namespace strata {
namespace {

using Clock = std::chrono::steady_clock;

// How many sequences the whole run trains on. Only with `epochs` can the last step be short.
int64_t total_sequences(const Job& job, const Samples& samples) {
  const auto batch = static_cast<double>(job.train.global_batch);
  const auto per_epoch = static_cast<double>(samples.sequences_per_epoch());
  double count = static_cast<double>(job.train.steps.value_or(0)) * batch;
  if (job.train.epochs) count = std::max(1.0, std::round(*job.train.epochs * per_epoch));
  if (job.train.tokens) {
    const double length = job.data.packing ? static_cast<double>(job.data.sequence_length.value())
                                           : static_cast<double>(samples.dataset().token_count()) / per_epoch;
    count = std::ceil(static_cast<double>(*job.train.tokens) / (batch * length)) * batch;
  }
  if (count > 0x1p52) throw InputError("The job trains on {:.3g} sequences, and the limit is 2^52.", count);
  return static_cast<int64_t>(count);
}

double training_flops_per_token(const Plan& plan) {
  double forward = 0;
  for (const UnitCost& unit : plan.models.front().units) forward += unit.flops_per_token;
  return 3 * forward * plan.layout.stages.front().tensor;
}

// The steps of one run, from the first to the last. Only the first rank has the folder.
class TrainingLoop {
 public:
  TrainingLoop(const PreparedJob& prepared, Samples& data, Samples* held_out, Engine& engine,
               RunFolder* folder, Ranks& ranks, Observer& observer)
      : job_(prepared.job()),
        device_(prepared.device()),
        data_(data),
        held_out_(held_out),
        engine_(engine),
        folder_(folder),
        ranks_(ranks),
        observer_(observer),
        sequences_(total_sequences(job_, data)),
        steps_(divide_up(sequences_, job_.train.global_batch)),
        flops_per_token_(training_flops_per_token(prepared.plan().plan)) {}

  void run() {
    evaluate(0);
    std::optional<Tracer> tracer;
    if (job_.train.trace_steps > 0) tracer.emplace(device_, engine_, ranks_);
    for (int64_t step = 1; step <= steps_; ++step) {
      ranks_.set_activity(fmt::format("step {}", step));
      const StepMetrics metrics = take_step(step);
      if (folder_ != nullptr) folder_->append(metrics);
      observer_.step_finished(metrics);
      if (step == std::min(job_.train.trace_steps, steps_)) save_trace(tracer->finish());
      watch_skips(metrics);
      if (step == steps_ || (job_.train.eval_every > 0 && step % job_.train.eval_every == 0)) evaluate(step);
    }
    if (bad_steps_ > 1) {
      observer_.notice(fmt::format("The last {} gave no finite gradient, so the model has probably diverged.",
                                   count_of(bad_steps_, "step")));
    }
  }

 private:
  StepMetrics take_step(int64_t step) {
    const Clock::time_point start = Clock::now();
    const int64_t first = (step - 1) * job_.train.global_batch;
    const int64_t count = std::min(job_.train.global_batch, sequences_ - first);
    const std::span<const Sequence> batch = data_.read(first, count);
    const double rate = learning_rate(job_.optimizer, step, steps_);
    const StepResult result = engine_.step(batch, job_.optimizer, rate);

    StepMetrics metrics = {.step = step,
                           .total_steps = steps_,
                           .loss = result.loss,
                           .grad_norm = result.gradient_norm,
                           .lr = rate,
                           .target_tokens = result.target_tokens,
                           .skipped = result.skipped};
    for (const Sequence& sequence : batch) metrics.tokens += static_cast<int64_t>(sequence.tokens.size());
    metrics.epoch = static_cast<double>(first + count) / static_cast<double>(data_.sequences_per_epoch());
    metrics.step_seconds = std::chrono::duration<double>(Clock::now() - start).count();
    metrics.tokens_per_second = static_cast<double>(metrics.tokens) / metrics.step_seconds;
    metrics.flops_per_second = metrics.tokens_per_second * flops_per_token_;
    return metrics;
  }

  void save_trace(const std::string& trace) {
    if (folder_ == nullptr) return;
    folder_->write_trace(trace);
    observer_.fact("trace", (folder_->path() / "trace.json").string());
  }

  void watch_skips(const StepMetrics& metrics) {
    if (metrics.target_tokens == 0)
      return observer_.notice(fmt::format("Step {} has no target tokens, and is skipped.", metrics.step));
    bad_steps_ = metrics.skipped ? bad_steps_ + 1 : 0;
    if (bad_steps_ == 0) return;
    observer_.notice(fmt::format("Step {} is skipped: its loss is {} and its gradient norm {}.", metrics.step,
                                 metrics.loss, metrics.grad_norm));
    if (bad_steps_ < job_.recovery.max_skipped_steps) return;
    throw Shared<Error>(
        "The job stops at step {}, after {} in a row that gave no finite gradient "
        "(recovery.max_skipped_steps). "
        "A lower optimizer.lr or a longer warm-up often helps.",
        metrics.step, count_of(bad_steps_, "step"));
  }

  void evaluate(int64_t step) {
    if (held_out_ == nullptr) return;
    const Evaluation evaluation = evaluate_on(engine_, *held_out_, job_.train.global_batch);
    if (folder_ != nullptr) folder_->append(step, evaluation);
    observer_.evaluated(step, evaluation);
  }

  const Job& job_;
  Device& device_;
  Samples& data_;
  Samples* held_out_;
  Engine& engine_;
  RunFolder* folder_;
  Ranks& ranks_;
  Observer& observer_;
  int64_t sequences_;
  int64_t steps_;
  double flops_per_token_;
  int64_t bad_steps_ = 0;  // in a row
};

void export_model(const ModelInputs& inputs, DType dtype, const ReadParameter& read, RunFolder& folder,
                  Reporter& reporter) {
  const ModelExport model = {.config = inputs.model().config,
                             .parameters = inputs.model().parameters(),
                             .dtype = dtype,
                             .source_folder = inputs.folder()};
  folder.publish_model([&](const std::filesystem::path& path) {
    const DType written = write_model(path, model, read);
    if (written != dtype)
      reporter.notice(fmt::format("Some weights are too large for {}, so the model is saved in {}.",
                                  name_of(dtype), name_of(written)));
    if (inputs.tokenizer() != nullptr) inputs.tokenizer()->save(path);
  });
}

}  // namespace

void train(const Job& job, const Environment& environment, Observer& observer) {
  Ranks ranks(environment.world, observer);
  ranks.together([&] {
    validate(job, JobUse::train);
    if (ranks.is_first()) RunFolder::check(job);
  });
  agree_on_job(ranks, job);
  const ModelInputs inputs = ranks.together([&] { return ModelInputs(job, environment, ranks.reporter()); });
  const PreparedJob prepared(job, Purpose::train, inputs, environment, ranks);

  const std::unique_ptr<Samples> data = prepared.open_samples(Samples::Part::train);
  const int64_t sequences = ranks.together([&] { return total_sequences(prepared.job(), *data); });
  const int64_t steps = divide_up(sequences, job.train.global_batch);
  observer.fact(
      "data", fmt::format("{}; {}, or {:.3g} epochs", data->describe(), count_of(steps, "step"),
                          static_cast<double>(sequences) / static_cast<double>(data->sequences_per_epoch())));
  std::unique_ptr<Samples> held_out;
  if (!job.data.eval.empty()) {
    held_out = prepared.open_samples(Samples::Part::eval);
    observer.fact("held out", held_out->describe());
  }
  if (steps == 1 && learning_rate(job.optimizer, 1, 1) == 0 && job.optimizer.lr > 0) {
    observer.notice(
        "The schedule falls to 0 at the last step, so this one step changes nothing. Use "
        "optimizer.schedule=constant.");
  }

  const std::optional<WeightReader> weights = prepared.open_weights();
  const DType export_dtype = job.export_.dtype.value_or(weights ? weights->stored_dtype() : DType::f32);
  ranks.together([&] {
    if (ranks.is_first() && job.export_.at_end)
      RunFolder::check_room(job, inputs.model().parameter_count() * size_of(export_dtype));
  });
  Job resolved = prepared.job_of_all_ranks();
  if (export_dtype != DType::f16) resolved.export_.dtype = export_dtype;  // only `auto` spells fp16
  if (job.optimizer.schedule == RateSchedule::wsd)
    resolved.optimizer.decay_steps = decay_steps(job.optimizer, steps);

  const std::unique_ptr<Engine> engine = prepared.start(weights);
  const std::unique_ptr<RunFolder> folder = ranks.together(
      [&] { return ranks.is_first() ? std::make_unique<RunFolder>(resolved, observer) : nullptr; });
  agree_on_folder(ranks, job);
  ranks.or_end_all([&] {
    TrainingLoop(prepared, *data, held_out.get(), *engine, folder.get(), ranks, observer).run();
    if (job.export_.at_end) {
      ranks.set_activity("the export");
      collect_weights(*engine, ranks.group(), [&](const ReadParameter& read) {
        export_model(inputs, export_dtype, read, *folder, observer);
      });
    }
    if (folder) folder->finish();
  });
}

}  // namespace strata
