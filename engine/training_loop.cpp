#include "engine/training_loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "engine/loader.h"
#include "engine/rate_schedule.h"
#include "engine/run/tracer.h"

namespace strata::engine {
namespace {

using Clock = std::chrono::steady_clock;

double training_flops_per_token(const Plan& plan) {
  return plan.models.front().training_flops_per_token() * plan.layout.stages.front().tensor;
}

class TrainingLoop : LoopParts {
 public:
  TrainingLoop(const LoopParts& parts, const checkpoint::Progress& done)
      : LoopParts(parts),
        job_(prepared.job()),
        flops_per_token_(training_flops_per_token(prepared.plan().plan)),
        done_(done),
        phase_(phase_after(done, job_)),
        loader_(data.order(), prepared.plan(), ranks.group()),
        health_(prepared, length, engine, ranks, observer, done.step) {
    done_.total_steps = length.steps(done);
  }

  Halt run() {
    begin();
    while (goes_on()) {
      ranks.set_activity(fmt::format("step {}", done_.step + 1));
      StepMetrics metrics = take_step();
      if (std::optional<Rollback> rollback = after_step(metrics)) return {done_, "", std::move(rollback)};
    }
    return end();
  }

 private:
  void begin() {
    if (!is_over()) request_ = stop_requests.agree(std::nullopt);
    // The job may have died between a step's checkpoint and its evaluation.
    if (!ranks.of_first(folder != nullptr && folder->has_evaluated(done_.step))) evaluate_if_due();
    if (goes_on() && is_stop_step() && stop_requests.owes_stop(done_.step)) request_ = "train.stop_after";
    last_traced_ = done_.step + job_.train.trace_steps;
    if (job_.train.trace_steps > 0 && goes_on()) tracer_.emplace(prepared.device(), engine, ranks);
  }

  // A step with a spike, or whose replicas differ, is neither saved nor recorded.
  std::optional<Rollback> after_step(StepMetrics& metrics) {
    step_seconds_ = metrics.step_seconds;
    if (!is_over()) request_ = stop_requests.agree(step_seconds_);
    if (has_full_batch_ && health_.is_sound(metrics, done_) && goes_on() && !is_stop_step() &&
        speeds.after_step(metrics))
      request_ = Halt::kReplan;
    const bool is_last = !goes_on() || is_stop_step();
    std::optional<Rollback> rollback = health_.judge(metrics, done_);
    if (!rollback && is_last) rollback = health_.look_for_divergence(done_.step);
    if (rollback) return rollback;

    saves.after_step(done_, health_.is_sound(metrics, done_), is_last && keeps_last(), metrics);
    record(metrics);
    if (tracer_ && (done_.step == last_traced_ || (done_.step < last_traced_ && is_last)))
      save_trace(tracer_->finish());
    if (std::optional<Rollback> blow_up = health_.limit_bad_steps(metrics, done_)) return blow_up;
    evaluate_if_due();
    if (is_last && goes_on()) request_ = "train.stop_after";
    return std::nullopt;
  }

  // A request may also come during an evaluation, when the step before it was not known to be the last.
  Halt end() {
    // After a signal of its own, `strata launch` would go on.
    if (!request_.empty() && is_stop_step() && !trained_batch_.empty()) request_ = "train.stop_after";
    if (std::optional<Rollback> rollback = health_.look_for_divergence(done_.step))
      return {done_, "", std::move(rollback)};
    if (keeps_last()) saves.keep(done_);
    const double loss = loss_after_last_update();
    const std::optional<Rollback> blow_up =
        is_over() ? health_.judge_result(loss, held_out_loss_, done_) : health_.judge_stop(loss, done_);
    saves.vouch(!blow_up);
    return {done_, request_, blow_up, ends_phase()};
  }

  // No step follows the last update, so what it has done is seen by scoring a batch again.
  double loss_after_last_update() {
    // A start that has taken no step may still export a checkpoint that nothing has vouched for.
    const bool scores_next = trained_batch_.empty() && is_over() && done_.skipped_in_a_row == 0;
    const Range samples = scores_next ? Range{done_.data_position, *job_.train.global_batch} : trained_batch_;
    if (samples.empty()) return 0;
    ranks.set_activity("the check of the last update");
    const auto [sequences, totals] = read_or_save(samples);
    return engine.total_loss(sequences, totals) / static_cast<double>(std::max<int64_t>(totals.targets, 1));
  }

  bool is_over() const { return done_.step >= done_.total_steps; }
  bool is_stop_step() const { return length.has_just_reached(job_.train.stop_after, done_); }
  bool ends_phase() const { return !is_over() && phase_after(done_, job_) != phase_; }
  bool goes_on() const { return !is_over() && !ends_phase() && request_.empty(); }
  bool keeps_last() const { return !is_over() || job_.checkpoint.every.is_on(); }

  // If the data has been overwritten under the run, the steps so far are saved before it ends.
  Loader::Batch read_or_save(Range samples) {
    try {
      return loader_.read(samples);
    } catch (const Shared<data::DataLostError>& loss) {
      saves.keep(done_);
      saves.finish();
      ranks.give_up(loss.what());
    }
  }

  StepMetrics take_step() {
    const Clock::time_point start = Clock::now();
    const Range samples = length.next_batch(done_);
    const auto [sequences, totals] = read_or_save(samples);
    const double reading_seconds = std::chrono::duration<double>(Clock::now() - start).count();
    length.advance(done_, samples, totals.tokens);
    if (goes_on()) loader_.prefetch(length.next_batch(done_));
    const double rate = learning_rate(job_.optimizer, length, done_);
    has_full_batch_ = samples.count == job_.train.global_batch;
    const Clock::time_point ready = Clock::now();
    const StepResult result = engine.step(sequences, rate, totals);
    const double busy =
        busy_part_of(std::chrono::duration<double>(Clock::now() - ready).count(), result.waits);
    if (folder != nullptr) folder->claim().check();
    done_.updates = engine.updates();
    if (!result.skipped) trained_batch_ = samples;
    if (result.target_tokens > 0) done_.skipped_in_a_row = result.skipped ? done_.skipped_in_a_row + 1 : 0;

    StepMetrics metrics = {.step = done_.step,
                           .total_steps = done_.total_steps,
                           .loss = result.loss,
                           .grad_norm = result.gradient_norm,
                           .lr = rate,
                           .sequences = samples.count,
                           .tokens = totals.tokens,
                           .target_tokens = result.target_tokens,
                           .epoch = length.mark(done_).epochs,
                           .skipped = result.skipped,
                           .waits = result.waits,
                           .routing = result.routing,
                           .busy_seconds = busy};
    metrics.step_seconds = std::chrono::duration<double>(Clock::now() - start).count();
    metrics.waits[static_cast<int>(WaitCause::data)] = reading_seconds;
    if (result.skipped) health_.mention_skip(result, loader_, samples, done_);
    return metrics;
  }

  void record(StepMetrics& metrics) {
    metrics.tokens_per_second = static_cast<double>(metrics.tokens) / metrics.step_seconds;
    metrics.flops_per_second = metrics.tokens_per_second * flops_per_token_;
    if (folder != nullptr) folder->append(metrics);
    if (dashboards != nullptr) dashboards->add(metrics);
    observer.step_finished(metrics);
  }

  void save_trace(const std::string& trace) {
    if (folder == nullptr) return;
    folder->write_trace(trace);
    observer.fact("trace", (folder->path() / "trace.json").string());
  }

  // One that a request cuts short is made after the resume.
  void evaluate_if_due() {
    const int64_t step = done_.step;
    if (held_out.empty() || !(step == 0 || is_over() || length.is_due(job_.train.eval_every, done_))) return;
    ranks.set_activity(fmt::format("the evaluation after step {}", step));
    const std::optional<Evaluation> evaluation = evaluate_on(engine, prepared, held_out, ranks.group(), [&] {
      if (goes_on()) request_ = stop_requests.agree(step_seconds_);
      return !request_.empty();
    });
    if (!evaluation) return;
    held_out_loss_ = evaluation->loss;
    if (folder != nullptr) folder->append(step, *evaluation);
    if (dashboards != nullptr) dashboards->add(step, *evaluation);
    observer.evaluated(step, *evaluation);
  }

  const Job& job_;
  double flops_per_token_;
  checkpoint::Progress done_;
  int phase_;
  Loader loader_;
  Health health_;
  std::optional<double> step_seconds_;  // of the latest
  std::string request_;                 // what has asked for a stop, if anything has
  Range trained_batch_;                 // of the latest step in this start that was not skipped
  bool has_full_batch_ = false;         // in the latest step; a short one does not show the ranks' speeds
  double held_out_loss_ = 0;
  int64_t last_traced_ = 0;
  std::optional<Tracer> tracer_;
};

}  // namespace

Halt run_steps(const LoopParts& parts, const checkpoint::Progress& done) {
  return TrainingLoop(parts, done).run();
}

std::optional<Evaluation> evaluate_on(Engine& engine, const PreparedJob& prepared,
                                      const std::vector<HeldOutSet>& sets, RankGroup& ranks,
                                      const std::function<bool()>& gives_up) {
  const auto evaluation_of = [](double sum, int64_t targets, const std::string& name) {
    const double loss = sum / static_cast<double>(targets);
    return Evaluation{.loss = loss, .perplexity = std::exp(loss), .tokens = targets, .name = name};
  };
  std::vector<Evaluation> named;
  double all_sum = 0;
  int64_t all_targets = 0;
  for (const auto& [name, samples] : sets) {
    Loader loader(samples->order(), prepared.plan(), ranks);
    const auto batch_from = [&, end = samples->sequences_per_epoch()](int64_t first) {
      return overlap({first, *prepared.job().train.global_batch}, {0, end});
    };
    double sum = 0;
    int64_t targets = 0;
    for (Range batch = batch_from(0); !batch.empty(); batch = batch_from(batch.end())) {
      if (gives_up && gives_up()) return std::nullopt;
      const auto [sequences, totals] = loader.read(batch);
      loader.prefetch(batch_from(batch.end()));
      sum += engine.total_loss(sequences, totals);
      targets += totals.targets;
    }
    if (!name.empty()) named.push_back(evaluation_of(sum, targets, name));
    all_sum += sum;
    all_targets += targets;
  }
  Evaluation all = evaluation_of(all_sum, all_targets, "");
  all.sets = std::move(named);
  return all;
}

}  // namespace strata::engine
