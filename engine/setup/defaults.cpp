#include "engine/setup/defaults.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/setup/agreement.h"
#include "job/keys.h"

namespace strata::engine {
namespace {

constexpr int64_t kUsualLength = 1024;
constexpr int64_t kShortestLength = 32;
constexpr int64_t kLengthMultiple = 128;

// Adam moves a weight by about the rate in each step, so a fine-tune of a few steps learns next to nothing.
constexpr int64_t kLeastStepsPerEpoch = 48;

// A pretrained model forgets at the rate that suits random weights, or adapters that start at zero.
constexpr double kFineTuningRate = 2e-5, kUsualRate = 3e-4;

constexpr double kRouterBiasRate = 1e-3;  // DeepSeek-V3's, in pre-training

struct LongestRow {
  int64_t tokens = 0, number = 0;
  std::string path;
};

struct RowSurvey {
  LongestRow conversation;  // which would lose its end
  int64_t labelled = 0;     // a row with labels of its own, whose answer would lose its prompt
  int64_t any = 0;
  int64_t kept_up_to = INT64_MAX;  // longer conversations will be dropped

  void add(const data::Dataset& dataset, const std::string& path) {
    if (const data::TokenCounts& counts = dataset.store().counts();
        counts.longest_conversation <= kept_up_to) {
      any = std::max(any, counts.longest);
      labelled = std::max(labelled, counts.longest_labelled);
      if (counts.longest_conversation > conversation.tokens)
        conversation = {counts.longest_conversation, counts.longest_conversation_at + 1, path};
      return;
    }
    data::ExtentCursor cursor(dataset.store());
    for (int64_t index = 0; index < dataset.document_count(); ++index) {
      const data::DocumentExtent& row = cursor.at(index);
      if (row.targets == 0 || (row.kind == data::DocumentKind::conversation && row.length > kept_up_to))
        continue;
      any = std::max(any, row.length);
      if (row.first_label >= 0) labelled = std::max(labelled, row.length);
      if (row.kind == data::DocumentKind::conversation && row.length > conversation.tokens)
        conversation = {row.length, index + 1, path};
    }
  }
};

class Defaults {
 public:
  Defaults(Job& job, job::JobUse use, const Model& model, Datasets& datasets,
           const checkpoint::Manifest* checkpoint, int ranks, Reporter& reporter)
      : job_(job),
        use_(use),
        model_(model),
        datasets_(datasets),
        checkpoint_(checkpoint),
        ranks_(ranks),
        reporter_(reporter) {}

  void settle() {
    if (!job_.data.sequence_length) {
      settle_length();
      if (job_.data.packing && !job_.origins.contains("data.packing")) settle_packing();
    }
    const bool leaves_all_open = !job_.train.global_batch && !job_.optimizer.lr && job_.optimizer.min_lr == 0;
    if (!job_.train.global_batch) settle_batch();
    if (!job_.optimizer.schedule && use_ == job::JobUse::train) settle_schedule(leaves_all_open);
    if (!job_.optimizer.lr && use_ == job::JobUse::train) settle_rate();
    if (!model_.routers.empty() && use_ == job::JobUse::train) settle_balancing();
    validate(job_, use_);  // min_lr against the rate, and the micro-batch against the batch
  }

 private:
  void explain(std::string_view key, std::string_view reason) {
    reporter_.fact("auto", fmt::format("{} is {}: {}", key, job_.text_of(key), reason));
  }

  bool inherit(std::string_view key) {
    const checkpoint::SavedSetting* saved = checkpoint_ != nullptr ? checkpoint_->find_setting(key) : nullptr;
    if (saved == nullptr || !job::find_job_key(key)->type.read(job::Setting::bare(saved->value), {}, job_))
      return false;
    explain(key, "as in the checkpoint");
    return true;
  }

  bool is_fine_tuning() const { return use_ != job::JobUse::evaluate && !job_.model.from.empty(); }

  RowSurvey survey_rows() {
    RowSurvey survey;
    if (job_.data.long_rows == job::LongRows::drop) survey.kept_up_to = model_.max_positions;
    if (use_ != job::JobUse::evaluate || !job_.data.has_eval()) {
      Job with_this_length = job_;
      std::vector<Job::Data::Phase>& phases = with_this_length.data.phases;
      phases.erase(
          std::ranges::find_if(phases, [](const auto& phase) { return phase.sequence_length.has_value(); }),
          phases.end());
      const std::vector<Job::Data::Source> sources = sources_of_all_phases(with_this_length);
      for (size_t i = 0; i < sources.size(); ++i) survey.add(datasets_.train()[i], sources[i].path);
    }
    const std::vector<Job::Data::HeldOut> sets = held_out_sets(job_);
    for (size_t i = 0; use_ != job::JobUse::show_data && i < sets.size(); ++i)
      survey.add(datasets_.eval()[i], sets[i].source.path);
    return survey;
  }

  // The fewest sequences that give every replica a micro-batch.
  int64_t least_batch() const {
    const Job::Parallel& keys = job_.parallel;
    const auto is_uneven = [](const Job::Stage& stage) { return !stage.batch_shares.empty(); };
    if (std::ranges::any_of(keys.stages, is_uneven))
      return std::max(kUsualBatch, job_.train.micro_batch.value_or(1));
    const int64_t pipeline = keys.schedule == Order::round_robin ? ranks_ : keys.pipeline.value_or(1);
    int64_t replicas =
        keys.stages.empty() ? keys.data.value_or(ranks_ / (keys.tensor.value_or(1) * pipeline)) : 1;
    for (const Job::Stage& stage : keys.stages)
      replicas = std::max(replicas, std::ssize(stage.ranks) / stage.tensor);
    return std::max<int64_t>(replicas, 1) * job_.train.micro_batch.value_or(1);
  }

  // About: packing leaves some of each sequence unfilled.
  int64_t sequences_per_epoch(int64_t length) {
    const std::vector<Job::Data::Source> sources = training_sources(job_);
    int64_t sequences = 0;
    for (size_t i = 0; i < sources.size(); ++i) {
      const data::Dataset& dataset = datasets_.train()[i];
      if (sources[i].weight == 0) continue;
      sequences += std::max(divide_up(dataset.token_count(), length),
                            job_.data.packing ? 0 : dataset.document_count());
    }
    return static_cast<int64_t>(static_cast<double>(sequences) * (1 - job_.data.eval_fraction));
  }

  void settle_length() {
    constexpr std::string_view kKey = "data.sequence_length";
    if (inherit(kKey)) {
      // Rows that have come since the checkpoint must not be cut unasked.
      const bool covered_all = checkpoint_->format > 1 && checkpoint_->find_setting(kKey)->was_auto;
      if (covered_all && !job_.data.long_rows)
        refuse_beyond(survey_rows().conversation, *job_.data.sequence_length, "the run has sequences of");
      return;
    }
    const RowSurvey rows = survey_rows();
    if (job_.data.long_rows.value_or(job::LongRows::refuse) == job::LongRows::refuse &&
        use_ != job::JobUse::show_data)
      refuse_beyond(rows.conversation, model_.max_positions, "the model has positions for");
    const int64_t longest = std::max(rows.conversation.tokens, rows.labelled);
    const int64_t usual = std::min(kUsualLength, model_.max_positions);
    int64_t& length = job_.data.sequence_length.emplace(
        std::clamp(round_up(longest, kLengthMultiple), usual, model_.max_positions));
    if (length > usual) return explain(kKey, fmt::format("the longest row has {} tokens", longest));

    const int64_t wanted = kLeastStepsPerEpoch * job_.train.global_batch.value_or(least_batch());
    while (is_fine_tuning() && job_.data.packing && length / 2 >= std::max(rows.any, kShortestLength) &&
           sequences_per_epoch(length) < wanted)
      length /= 2;
    explain(kKey,
            length < usual
                ? fmt::format("it holds the longest row, of {} tokens, and gives so little data more steps",
                              rows.any)
            : usual < kUsualLength ? "the model's limit"
                                   : "the usual length");
  }

  // One long row makes every sequence long, and a few of those then hold all the short rows.
  void settle_packing() {
    constexpr std::string_view kKey = "data.packing";
    if (checkpoint_ != nullptr) {
      if (checkpoint_->value_of(kKey) == "false") inherit(kKey);
      return;
    }
    if (!is_fine_tuning()) return;
    const int64_t packed = sequences_per_epoch(*job_.data.sequence_length);
    if (packed >= kLeastStepsPerEpoch * job_.train.global_batch.value_or(least_batch())) return;
    job_.data.packing = false;
    job_.data.packing = sequences_per_epoch(*job_.data.sequence_length) <= 4 * packed;
    if (!job_.data.packing)
      explain(kKey, fmt::format("packed, the rows would fill only about {}", count_of(packed, "sequence")));
  }

  void refuse_beyond(const LongestRow& row, int64_t limit, std::string_view whose) const {
    if (row.tokens <= limit) return;
    throw InputError(
        "{}: row {} is a conversation of {} tokens, and {} {}. Set data.long_rows to drop, which leaves such "
        "rows out, or to truncate, which cuts their ends off; or set data.sequence_length.",
        row.path, row.number, row.tokens, whose, limit);
  }

  void settle_batch() {
    constexpr std::string_view kKey = "train.global_batch";
    if (inherit(kKey)) return;
    int64_t& batch = job_.train.global_batch.emplace(kUsualBatch);
    std::string reason = "the usual batch";
    if (is_fine_tuning() && use_ == job::JobUse::train) {
      const int64_t sequences = sequences_per_epoch(*job_.data.sequence_length);
      while (batch > 1 && sequences / batch < kLeastStepsPerEpoch) batch /= 2;
      if (batch < kUsualBatch)
        reason = fmt::format("an epoch has only about {}, and fine-tuning needs some dozens of steps",
                             count_of(sequences, "sequence"));
    }
    if (const int64_t least = least_batch(); batch < least) {
      batch = least;
      reason = "the fewest that give each replica a micro-batch";
    }
    if (use_ == job::JobUse::train) explain(kKey, reason);
  }

  // A falling rate halves what the steps add up to, and so few have no noise to average out at the end.
  void settle_schedule(bool leaves_all_open) {
    constexpr std::string_view kKey = "optimizer.schedule";
    if (inherit(kKey)) return;
    job_.optimizer.schedule = job::RateSchedule::cosine;
    if (!is_fine_tuning() || !job_.train.epochs) return;
    const double sequences =
        *job_.train.epochs * static_cast<double>(sequences_per_epoch(*job_.data.sequence_length));
    if (sequences >= static_cast<double>(kLeastStepsPerEpoch * *job_.train.global_batch)) return;
    if (!leaves_all_open)
      return explain(kKey,
                     "the job sets a rate or a batch, though so few steps learn more at a constant rate");
    job_.optimizer.schedule = job::RateSchedule::constant;
    explain(kKey, "so little data gives too few steps to learn at a falling rate");
  }

  void settle_rate() {
    constexpr std::string_view kKey = "optimizer.lr";
    if (inherit(kKey)) return;
    job_.optimizer.lr = is_fine_tuning() && !job_.model.lora ? kFineTuningRate : kUsualRate;
    explain(kKey, job_.model.lora    ? "for LoRA"
                  : is_fine_tuning() ? "for full fine-tuning"
                                     : "for random weights");
  }

  void settle_balancing() {
    if (constexpr std::string_view kKey = "train.router_loss"; !job_.train.router_loss && !inherit(kKey)) {
      job_.train.router_loss = model_.architecture->router_loss;
      explain(kKey, *job_.train.router_loss > 0 ? "the model's router_aux_loss_coef"
                                                : "the model has no such loss");
    }
    constexpr std::string_view kKey = "train.router_bias_rate";
    const bool has_bias = std::ranges::any_of(model_.trained_parameters(), &models::Parameter::follows_loads);
    if (job_.train.router_bias_rate || !has_bias || inherit(kKey)) return;
    job_.train.router_bias_rate = is_fine_tuning() ? 0 : kRouterBiasRate;
    explain(kKey, is_fine_tuning() ? "fine-tuning keeps the routers' bias" : "for random weights");
  }

  Job& job_;
  job::JobUse use_;
  const Model& model_;
  Datasets& datasets_;
  const checkpoint::Manifest* checkpoint_;
  int ranks_;
  Reporter& reporter_;
};

Job with_date(Job job, const ModelInputs& inputs, const checkpoint::Manifest* checkpoint, Ranks& ranks) {
  job.data.date = ranks.of_first(ranks.together([&] { return resolve_date(job, inputs, checkpoint); }));
  return job;
}

}  // namespace

SettledJob::SettledJob(const Job& asked, job::JobUse use, ModelInputs& inputs, const Environment& environment,
                       Ranks& ranks, const checkpoint::Manifest* checkpoint)
    : job(with_date(asked, inputs, checkpoint, ranks)), datasets(job, inputs, environment, ranks.reporter()) {
  ranks.together([&] {
    settle_chat_template(job, use, inputs, datasets, ranks.reporter());
    if (use == job::JobUse::train && checkpoint == nullptr) check_chat_template(job, datasets);
    if (use == job::JobUse::train && inputs.tokenizer() != nullptr)
      inputs.add_stop_tokens(find_answer_ends(*inputs.tokenizer(), datasets));
    Defaults(job, use, inputs.model(), datasets, checkpoint, ranks.size(), ranks.reporter()).settle();
  });
  // Hosts whose data differs are told so when the samples are opened.
  job.data.sequence_length = ranks.of_first(job.data.sequence_length);
  job.train.global_batch = ranks.of_first(job.train.global_batch);
}

// The cache has a lock, so one rank tokenizes while those that share its cache wait.
std::unique_ptr<Samples> SettledJob::open_samples(const Job& phase, Ranks& ranks) {
  auto samples = ranks.together(
      [&] { return std::make_unique<Samples>(phase, Samples::Part::train, datasets, ranks.reporter()); });
  agree_on_data(ranks, "data.train", *samples);
  return samples;
}

std::vector<HeldOutSet> SettledJob::open_held_out(const Job& phase, Ranks& ranks) {
  std::vector<Job::Data::HeldOut> listed = held_out_sets(phase);
  if (phase.data.eval_fraction > 0) listed.emplace_back();
  std::vector<HeldOutSet> sets;
  for (const Job::Data::HeldOut& set : listed) {
    sets.push_back({set.name, ranks.together([&] {
                      return std::make_unique<Samples>(phase, Samples::Part::eval, datasets, ranks.reporter(),
                                                       sets.size());
                    })});
    agree_on_data(ranks, "data.eval", *sets.back().samples);
  }
  return sets;
}

void describe(const std::vector<HeldOutSet>& sets, Reporter& reporter) {
  for (const auto& [name, samples] : sets)
    reporter.fact("held out", (name.empty() ? "" : name + ": ") + samples->describe());
}

}  // namespace strata::engine
