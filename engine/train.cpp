#include "core/text.h"
#include "engine/checkpoints/description.h"
#include "engine/checkpoints/job_storage.h"
#include "engine/checkpoints/resume.h"
#include "engine/export_model.h"
#include "engine/phases.h"
#include "engine/rate_schedule.h"
#include "engine/recovery/go_back.h"
#include "engine/run/engine.h"
#include "engine/setup/agreement.h"
#include "engine/setup/defaults.h"
#include "engine/setup/summary.h"
#include "engine/training_loop.h"
#include "job/run_point.h"
#include "planner/expert_order.h"

namespace strata::engine {
namespace {

using checkpoint::Level;

constexpr double kDealingGainToMention = 1.1;

// An error loses its type on its way to the other ranks, so the one that meets it tells its kind.
template <typename Work>
auto telling_folder_faults(const Environment& environment, const Work& work) {
  try {
    return work();
  } catch (const FolderBusy&) {
    if (environment.on_folder_fault) environment.on_folder_fault(FolderFault::busy);
    throw;
  } catch (const FolderLost&) {
    if (environment.on_folder_fault) environment.on_folder_fault(FolderFault::lost);
    throw;
  }
}

// A training job, from its start-up to its export. Only the first rank has the folder.
class Run {
 public:
  // Refuses all that it can before any state is allocated or any file written.
  Run(const Job& job, const Environment& environment, Ranks& ranks, Observer& observer, bool has_gone_back,
      std::optional<Replan>& replan)
      : job_(job),
        has_gone_back_(has_gone_back),
        replan_(replan),
        environment_(environment),
        ranks_(ranks),
        observer_(observer),
        folder_(ranks.together([&] {
          return ranks.is_first()
                     ? telling_folder_faults(environment, [&] { return std::make_unique<RunFolder>(job); })
                     : nullptr;
        })),
        storage_(open_storage(job, folder_ ? folder_->record() : RunRecord(), environment, ranks)),
        resume_(job, storage_, ranks) {
    on_first([&] { folder_->check_trust(job); });
    if (!continues()) on_first([&] { folder_->check_restart(job); });
    ranks.together(
        [&] { inputs_.emplace(job, environment, ranks.reporter(), RunStart{resume_.manifest()}); });
    settled_.emplace(job, job::JobUse::train, *inputs_, environment, ranks, resume_.manifest());
    settle_train_tokens(job, *inputs_, resume_.manifest(), settled_->datasets, ranks);
    phases_.emplace(*settled_, resume_.manifest(), ranks);
    prepared_.emplace(phases_->job(), Purpose::train, *inputs_, environment, ranks, earlier_run());
    data_ = &phases_->samples();
    held_out_ = settled_->open_held_out(phases_->job(), ranks);
    weights_ = prepared_->open_weights();
    base_.emplace(job, *inputs_, weights_, resume_.manifest(), ranks);
    const checkpoint::Manifest* saved = resume_.manifest();
    identity_ =
        ranks.together([&] { return identity_of(prepared_->job(), *inputs_, weights_, *data_, saved); });
    own_data_identity_ = identity_.data;
    settle_progress();
    phases_->check(length_->pacing(), *prepared_, ranks);
    describe_data();
    export_dtype_ = settle_export_dtype(prepared_->job(), weights_, resume_.manifest());
    check_space_for_export();
  }

  // Gives nothing if the run must start again: it has gone back to an earlier step, reached another phase, or
  // wants another plan.
  std::optional<Ending> run() {
    std::unique_ptr<Engine> engine = start_engine();
    if (!engine) return std::nullopt;
    const Job resolved = resolve();
    const checkpoint::Manifest header = {.writer = "strata " STRATA_VERSION,
                                         .run_id = storage_.run_id,
                                         .start = std::ssize(storage_.starts),
                                         .progress = done_,
                                         .identity = identity_to_save(identity_, *base_),
                                         .order = data_->order().record(),
                                         .settings = settings_of(job_, resolved)};
    claim_folder(resolved, resume_.manifest() != nullptr
                               ? resume_.mention_changes(compared_identity_, header.settings)
                               : Json::Array());
    on_first([&] { base_->keep(observer_); });
    std::optional<Saves> saves;
    in_claimed_folder([&] {
      saves.emplace(job_, *length_, storage_, saver_options(), header, *engine, ranks_, observer_);
    });

    std::optional<Ending> ending;
    ranks_.or_end_all([&] { in_claimed_folder([&] { ending = train_with(*engine, saves); }); });
    ranks_.vitals().on_failure(nullptr);
    engine.reset();
    if (ending == Ending::finished) report_step_time();
    return ending;
  }

 private:
  std::unique_ptr<Engine> start_engine() {
    const bool resumes = resume_.manifest() != nullptr;
    const bool is_saved_whole = resumes && inputs_->model().tuning.trains_all();
    std::unique_ptr<Engine> engine = is_saved_whole ? prepared_->start_blank() : prepared_->start(weights_);
    check_space_for_export();  // again, since the NVMe tier may be on the same disk
    const auto is_in_phase = [&] {
      return phase_after(resume_.manifest()->progress, job_) == phases_->current();
    };
    if (resumes) {
      ranks_.or_end_all([&] {
        resume_.restore(*engine, [&] {
          if (is_in_phase()) settle_progress();
        });
      });
      if (!is_in_phase()) {  // all checkpoints of this phase are damaged
        const int64_t step = resume_.manifest()->progress.step;
        if (!continues())
          throw Shared<InputError>(
              "The newest checkpoint is damaged. To go on from step {}, name that one in checkpoint.resume.",
              step);
        checkpoint::tidy(storage_, step, ranks_.group(), observer_);
        return nullptr;
      }
    }
    if (length_->is_past(job_.train.stop_after, done_.before))
      observer_.notice(fmt::format("The run is past train.stop_after, at step {}, so it will not stop there.",
                                   done_.step));
    return engine;
  }

  // Later checkpoints go before the lines of their steps.
  void claim_folder(const Job& resolved, const Json::Array& changes) {
    on_first([&] { folder_->claim(phases_->for_job_file(resolved), own_step(), observer_); });
    agree_on_folder(ranks_, job_);
    claim_ = {storage_.run_folder, ranks_.group().from_first(folder_ ? folder_->claim().token : "")};
    storage_.files = &claimed_files_.emplace(*storage_.files, claim_);
    in_claimed_folder([&] { checkpoint::tidy(storage_, done_.step, ranks_.group(), observer_); });
    const std::string memory = gather_memory_record(prepared_->plan().programs, ranks_.group());
    on_first([&] {
      events_.add_start(
          done_.step, ranks_.size(), has_gone_back_ ? began_ : unix_seconds(ranks_.vitals().born),
          {{"total_steps", length_->steps(done_)}, {"changes", changes}, {"cut_rows", data_->cut_rows()}});
      folder_->rewind(own_step());
      if (!has_gone_back_) mention_uneven_experts();
      if (length_->skipped_data().size() != folder_->record().skipped_data.size())
        folder_->set_skipped_data(length_->skipped_data());
      write_file_atomically(job_.output / "memory.json", memory);
      dashboards_ = std::make_unique<Dashboards>(job_.output, own_step(), observer_,
                                                 [claim = claim_] { return claim.is_held(); });
      real_file_system().sync_folder(job_.output);  // the hosts' levels are found by the id in it
    });
    ranks_.vitals().on_failure([events = events_, claim = claim_](const Failure& failure) {
      if (claim.is_held()) events.add_failure(failure);
    });
  }

  void mention_uneven_experts() const {
    const std::optional<planner::Dealing> dealing =
        planner::deal_experts(folder_->routing().tokens, job_.parallel.expert_order, inputs_->model(),
                              prepared_->plan().plan.layout);
    if (!dealing || dealing->load_before <= kDealingGainToMention * dealing->load_after) return;
    observer_.notice(
        fmt::format("The busiest rank's experts have had {:.2f} times its share of the tokens, and another "
                    "parallel.expert_order would make that {:.2f}. To go on with it, train the job that "
                    "strata plan --out writes.",
                    dealing->load_before, dealing->load_after));
  }

  std::optional<Ending> train_with(Engine& engine, std::optional<Saves>& saves) {
    StopRequests requests(job_, environment_, ranks_);
    SpeedWatch speeds(phases_->job(), *prepared_, replan_, environment_, unix_seconds() - began_, ranks_,
                      observer_);
    const Halt halt = run_steps({*prepared_, *length_, *data_, held_out_, engine, *saves, requests, speeds,
                                 folder_.get(), dashboards_.get(), ranks_, observer_},
                                done_);
    const bool is_finished = halt.request.empty() && !halt.rollback && !halt.ends_phase;
    if (is_finished && job_.export_.at_end) write_results(engine);
    ranks_.set_activity("the last checkpoint");
    saves->finish();
    saves.reset();
    if (halt.rollback) {
      const int64_t batch = length_->pacing().batch_after({halt.done.before});
      const Range suspects =
          overlap({halt.done.data_position - 2 * batch, 2 * batch}, {0, halt.done.data_position});
      go_back(*halt.rollback, suspects, settled_->job, storage_, folder_.get(), ranks_);
      return std::nullopt;
    }
    if (folder_) folder_->claim().check();
    if (folder_) folder_->write_routing();
    if (halt.request.empty() && halt.ends_phase) {
      if (folder_) events_.add("phase", {{"step", halt.done.step}, {"phase", phase_after(halt.done, job_)}});
      return std::nullopt;
    }
    if (halt.request == Halt::kReplan) {
      replan_ = speeds.replan(halt.done.step);
      return std::nullopt;
    }
    if (folder_ && is_finished) folder_->finish(halt.done.step);
    checkpoint::remove_host_levels(storage_, ranks_.group());
    requests.acknowledge();
    if (folder_) events_.add_end(is_finished ? "finish" : "stop", halt.done.step, halt.request);
    if (is_finished) return Ending::finished;
    observer_.fact("stopped", fmt::format("after step {}, by {}; run the same command to go on",
                                          halt.done.step, halt.request));
    return Ending::stopped;
  }

  void on_first(const std::function<void()>& work) {
    ranks_.together([&] {
      if (folder_) telling_folder_faults(environment_, work);
    });
  }

  void in_claimed_folder(const std::function<void()>& work) const {
    try {
      claim_.blame_if_lost(work);
    } catch (const FolderLost& error) {
      // The first rank reports a shared error. If it still sees the folder, only this host has lost it.
      const bool reports = ranks_.is_first() || dynamic_cast<const OnEveryRank*>(&error) == nullptr;
      if (reports && environment_.on_folder_fault) environment_.on_folder_fault(FolderFault::lost);
      throw;
    }
  }

  // Whether the folder's run goes on, rather than starts over.
  bool continues() { return resume_.manifest() != nullptr && resume_.continues_run(); }
  int64_t own_step() { return continues() ? done_.step : 0; }

  // Only the first rank knows of the carried tensors.
  int64_t model_bytes() const {
    const Model& model = inputs_->model();
    const bool writes_model = !model.tuning.lora || job_.export_.merge;
    return model.export_bytes(export_dtype_, job_.export_.merge) +
           (writes_model ? base_->rest().carried().bytes() : 0);
  }

  void check_space_for_export() {
    on_first([&] {
      const int64_t bytes = (job_.export_.at_end ? model_bytes() : 0) + base_->rest().bytes_to_keep();
      if (bytes > 0) RunFolder::check_room(job_, bytes);
    });
  }

  EarlierRun earlier_run() {
    return {phases_->checkpoint_of_same_steps(),
            ranks_.together([&] { return storage_.held_bytes(Level::memory); }),
            replan_ ? &replan_->cluster : nullptr};
  }

  // Where the run stands in its data and its budget. Again if the checkpoint turns out to be damaged.
  void settle_progress() {
    const Job& job = prepared_->job();
    const checkpoint::Manifest* saved = resume_.manifest();
    bool has_same_data = true, has_data_of_a_phase = true;
    if (saved != nullptr) {
      const checkpoint::DataOrder order = ranks_.together([&] {
        return order_of(*saved, saved->identity.data == own_data_identity_, job, *data_, *inputs_,
                        environment_);
      });
      // Weights of 6:3:1 and of 0.6:0.3:0.1 are spelt differently, and give the same order.
      has_same_data = data_->order().is_same_as(order);
      identity_.data = has_same_data ? saved->identity.data : own_data_identity_;
      has_data_of_a_phase = phases_->has_order(order);
      compared_identity_ = identity_;
      if (has_data_of_a_phase) compared_identity_.data = saved->identity.data;
      resume_.check(compared_identity_, inputs_->model());
      ranks_.together([&] {
        data_->order().go_on_from(order, saved->progress.data_position);
        done_ = progress_from(*saved, has_same_data, job, *data_);
        // Another phase's losses are no measure of this one's.
        if (phase_after(done_.before, job) != phases_->current()) done_.smoothed_loss = done_.first_loss = 0;
      });
    }
    // Places in other data mean nothing.
    const std::string own =
        folder_ && (has_data_of_a_phase || has_gone_back_) ? pack(folder_->record().skipped_data) : "";
    const auto skipped_data = unpack<RunRecord::SkippedData>(ranks_.group().from_first(own));
    ranks_.together(
        [&] { length_.emplace(settled_->job, data_->order(), phases_->pacing(done_), done_, skipped_data); });
    if (continues()) on_first([&] { folder_->check_more_to_do(job_, length_->steps(done_)); });
    if (!length_->is_overshot(done_)) return;
    throw Shared<InputError>(
        "The job has {}{}, but its checkpoint is of step {}, which is past that. Lengthen the job, or export "
        "the checkpoint with 'strata ckpt export'.",
        job.train.epochs == 1 ? "1 " : "",
        job.train.steps ? count_of(*job.train.steps, "step") : to_text(length_->budget()), done_.step);
  }

  void describe_data() {
    const double epochs = data_->order().epochs(length_->end_position());
    const std::string steps = (job_.train.tokens ? "about " : "") + count_of(length_->steps(done_), "step");
    if (job_.data.phases.empty())
      observer_.fact("data", fmt::format("{}; {}, or {:.3g} epochs", data_->describe(), steps, epochs));
    phases_->describe(length_->pacing(), observer_);
    data_->report_sources(length_->end_position(), observer_);
    describe(held_out_, observer_);
    const job::RunPoint& warmup = job_.optimizer.warmup_steps;
    if (const double share = length_->budget().amount / length_->in_budget_unit(warmup); share < 1 - 1e-9) {
      observer_.notice(
          fmt::format("{} is {}, but the run has only {}, so the rate reaches {:.2g}% of its peak. A share "
                      "of the run, such as 3%, fits any length.",
                      job_.locate("optimizer.warmup_steps"), to_text(warmup), steps, 100 * share));
    }
  }

  Job resolve() const {
    Job resolved = phases_->as_asked(prepared_->job_of_all_ranks());
    if (export_dtype_ != DType::f16) resolved.export_.dtype = export_dtype_;  // only `auto` spells fp16
    if (job_.optimizer.schedule == job::RateSchedule::wsd)
      resolved.optimizer.decay_steps = decay_length(job_.optimizer);
    resolved.checkpoint.local_every = job_.checkpoint.local_interval();
    return resolved;
  }

  checkpoint::SaverOptions saver_options() {
    checkpoint::SaverOptions options = {.other_bytes = job_.export_.at_end ? model_bytes() : 0};
    on_first([&] {
      options.attachments = attachments_of(job_, *inputs_, *base_, folder_->scratch_path());
      options.before_commit = [this] { folder_->sync(); };
    });
    return options;
  }

  void write_results(Engine& engine) {
    ranks_.set_activity("the export");
    export_model(
        {job_, environment_, *inputs_, export_dtype_, *base_, engine, folder_.get(), ranks_, observer_});
  }

  // The simulated step of the plan that ran, beside the measured one. The run is over and saved, so an error
  // here fails it only if other ranks would wait for this one.
  void report_step_time() {
    try {
      const std::optional<double> predicted = prepared_->predict_step();
      if (!predicted || !ranks_.is_first()) return;
      const double measured = events_.usual_step_seconds();
      if (measured == 0) return;
      ranks_.reporter().fact(
          "step time", fmt::format("predicted {:.3g} s, measured {:.3g} s ({:+.0f}%)", *predicted, measured,
                                   100 * (measured / *predicted - 1)));
    } catch (const Error& error) {
      if (ranks_.size() > 1 && dynamic_cast<const OnEveryRank*>(&error) == nullptr) throw;
      ranks_.reporter().notice(fmt::format("The step time was not predicted. {}", error.what()));
    }
  }

  const Job& job_;
  bool has_gone_back_;             // to a checkpoint, in this process
  std::optional<Replan>& replan_;  // the latest, in this process
  const double began_ = unix_seconds();
  const Environment& environment_;
  Ranks& ranks_;
  Observer& observer_;
  std::unique_ptr<RunFolder> folder_;
  FolderClaim claim_;
  EventLog events_{job_.output};
  std::unique_ptr<Dashboards> dashboards_;
  std::optional<ClaimedFiles> claimed_files_;
  checkpoint::Storage storage_;
  Resume resume_;
  std::optional<ModelInputs> inputs_;
  std::optional<SettledJob> settled_;
  std::optional<Phases> phases_;
  std::optional<PreparedJob> prepared_;
  Samples* data_ = nullptr;  // of this phase
  std::vector<HeldOutSet> held_out_;
  std::optional<InitialWeights> weights_;
  std::optional<RunBase> base_;
  checkpoint::Identity identity_;
  checkpoint::Identity compared_identity_;  // with the checkpoint's data, if that is of another phase
  std::string own_data_identity_;  // `identity_` has the checkpoint's instead, if that means the same
  DType export_dtype_ = DType::f32;
  checkpoint::Progress done_;  // before this start
  std::optional<RunLength> length_;
};

}  // namespace

Ending train(const Job& job, const Environment& environment, Observer& observer) {
  Ranks ranks(environment.world, observer);
  ranks.together([&] { job::validate(job, job::JobUse::train); });
  agree_on_job(ranks, job);
  Job next = job;
  std::optional<Replan> replan;
  for (bool has_gone_back = false;; has_gone_back = true) {
    if (const std::optional<Ending> ending =
            Run(next, environment, ranks, observer, has_gone_back, replan).run())
      return *ending;
    // The run starts again from a checkpoint.
    next.checkpoint.resume.never = false;
    ranks.set_activity("start-up");
  }
}

}  // namespace strata::engine
