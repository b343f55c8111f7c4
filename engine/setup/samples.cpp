#include "engine/setup/samples.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/hash.h"
#include "core/json_fields.h"
#include "core/random.h"
#include "core/text.h"
#include "engine/folder/run_record.h"
#include "job/data_keys.h"
#include "job/scalars.h"

namespace strata::engine {
namespace {

void report_losses(const Samples::Source& source, const Job& job, bool is_held_out, Reporter& reporter) {
  const data::EpochCounts& counts = source.sampler.counts();
  const int64_t length = job.data.sequence_length.value();
  const int64_t rows = counts.documents + counts.dropped_as_long + counts.dropped_without_answer;
  const std::string name = source.path + (is_held_out ? " (held out)" : "");
  const bool drops = job.data.long_rows == job::LongRows::drop;
  if (job.data.long_rows == job::LongRows::refuse && counts.truncated + counts.dropped_as_long > 0) {
    throw InputError(
        "{}: {} of {} rows are longer than {}, which is {}. Raise it, or set data.long_rows to truncate or "
        "drop.",
        name, counts.truncated + counts.dropped_as_long, rows, job.locate("data.sequence_length"), length);
  }
  if (counts.targets == 0 && counts.dropped_as_long > 0) {
    throw InputError("{}: no target is left: in {} of {} rows, the {} past {}, which is {}. Raise it.", name,
                     counts.dropped_as_long, rows, drops ? "last token lies" : "first answer starts",
                     job.locate("data.sequence_length"), length);
  }
  if (counts.targets == 0) {
    throw InputError("{} is {}, which leaves no target to {} in {}. Change it, or use data.eval.",
                     job.locate("data.eval_fraction"), job.data.eval_fraction,
                     is_held_out ? "evaluate on" : "train on", source.path);
  }
  const auto report = [&](int64_t count, const std::string& what) {
    if (count > 0)
      reporter.notice(
          fmt::format("{}: {} of {} rows {} {}.", name, count, rows, count == 1 ? "is" : "are", what));
  };
  report(counts.truncated, fmt::format("truncated to the {} tokens of data.sequence_length", length));
  report(counts.dropped_as_long, fmt::format("dropped, as {} the {} tokens of data.sequence_length",
                                             drops ? "longer than" : "no answer starts within", length));
  report(counts.dropped_without_answer, "dropped for lack of an assistant turn to train on");
}

bool reads_alike(const Job::Data::Source& a, const Job::Data::Source& b) {
  return a.path == b.path && a.columns == b.columns && a.encoding == b.encoding;
}

}  // namespace

Auto<std::chrono::year_month_day> resolve_date(const Job& job, const ModelInputs& inputs,
                                               const checkpoint::Manifest* checkpoint) {
  if (job.data.date || inputs.tokenizer() == nullptr || !data::ChatTemplate::uses_date(*inputs.tokenizer()))
    return job.data.date;
  const std::optional<RunRecord> run = job.output.empty() ? std::nullopt : RunRecord::of(job.output);
  std::string earlier(run ? text_at(run->job, "data.date") : "");
  if (checkpoint != nullptr) earlier = checkpoint->value_of("data.date").value_or(earlier);
  return job::key_types::date().parse(job::Setting::bare(earlier), {}).value_or(data::today());
}

std::vector<Job::Data::Source> training_sources(const Job& job) {
  return job.data.train_sources.empty() ? std::vector<Job::Data::Source>{{job.data.train}}
                                        : job.data.train_sources;
}

std::vector<Job::Data::Source> sources_of_all_phases(const Job& job) {
  std::vector<Job::Data::Source> sources = training_sources(job);
  for (const Job::Data::Phase& phase : job.data.phases) {
    for (const Job::Data::Source& source : phase.train) {
      if (std::ranges::none_of(sources, [&](const auto& other) { return reads_alike(source, other); }))
        sources.push_back(source);
    }
  }
  return sources;
}

std::vector<Job::Data::HeldOut> held_out_sets(const Job& job) {
  return job.data.eval.empty() ? job.data.eval_sets : std::vector<Job::Data::HeldOut>{{"", {job.data.eval}}};
}

size_t Datasets::number_of(const Job::Data::Source& source, size_t place) const {
  if (place < sources_.size() && reads_alike(source, sources_[place])) return place;
  return std::ranges::find_if(sources_, [&](const auto& other) { return reads_alike(source, other); }) -
         sources_.begin();
}

data::Dataset Datasets::open(const Job::Data::Source& source, data::DataUse use) const {
  const std::optional<int64_t> cache_limit = environment_.cache_limit.empty()
                                                 ? data::kDefaultCacheBytes
                                                 : job::parse_bytes(environment_.cache_limit);
  if (!cache_limit)
    throw InputError("STRATA_CACHE_LIMIT is {}, but it takes a size such as 20GiB.",
                     quote(environment_.cache_limit));
  data::SourceContext context = {.use = use, .own_folders = {job_.output, environment_.cache_folder}};
  if (use == data::DataUse::held_out) {
    for (const Job::Data::Source& other : sources_) {
      if (!other.path.empty()) context.other_side.push_back(other.path);
    }
  } else {
    for (const Job::Data::HeldOut& set : held_out_sets(job_)) context.other_side.push_back(set.source.path);
  }
  std::optional<data::ChatOptions> chat;
  if (job_.data.chat_template != "none")
    chat = {resolve_date(job_, inputs_).value_or(data::today()), job_.data.template_variables};
  return data::Dataset::open({.path = source.path,
                              .tokenizer = inputs_.tokenizer(),
                              .vocabulary_size = inputs_.model().vocabulary_size,
                              .cache_folder = environment_.cache_folder,
                              .threads = thread_count(job_),
                              .rows = row_options(source, job_.data),
                              .chat = chat,
                              .token_bytes = job_.data.token_bytes.value_or(0),
                              .context = context,
                              .cache_limit_bytes = *cache_limit},
                             reporter_);
}

const std::vector<data::Dataset>& Datasets::train() {
  if (!train_.empty()) return train_;
  std::vector<data::Dataset> opened;
  opened.reserve(sources_.size());
  for (const Job::Data::Source& source : sources_) opened.push_back(open(source, data::DataUse::training));
  return train_ = std::move(opened);
}

const std::vector<data::Dataset>& Datasets::eval() {
  if (!eval_.empty()) return eval_;
  std::vector<data::Dataset> opened;
  for (const Job::Data::HeldOut& set : held_out_sets(job_))
    opened.push_back(open(set.source, data::DataUse::held_out));
  return eval_ = std::move(opened);
}

// A source keeps its seed, and so its order, in whichever phase and place it is listed.
Samples::Samples(const Job& job, Part part, Datasets& datasets, Reporter& reporter, size_t set) {
  const bool is_held_out = part == Part::eval && !job.data.has_eval();
  const bool is_of_train = part == Part::train || is_held_out;
  const std::vector<Job::Data::Source> listed = part == Part::train ? training_sources(job)
                                                : is_held_out
                                                    ? datasets.sources()
                                                    : std::vector{held_out_sets(job).at(set).source};
  data::SamplerOptions options{.sequence_length = job.data.sequence_length.value(),
                               .shuffle = part == Part::train && job.data.shuffle,
                               .packing = job.data.packing,
                               .split = {job.data.eval_fraction, is_held_out},
                               .drops_long_rows = job.data.long_rows == job::LongRows::drop};
  std::vector<SampleOrder::Source> ordered;
  std::vector<double> weights;
  for (size_t i = 0; i < listed.size(); ++i) {
    const size_t number = is_of_train ? datasets.number_of(listed[i], i) : set;
    options.seed = job.seed;
    for (size_t before = 0; before < number; ++before) options.seed = random_key(options.seed, "next source");
    const Source& source = sources_.emplace_back(
        listed[i].path, (is_of_train ? datasets.train() : datasets.eval()).at(number), options, reporter);
    report_losses(source, job, is_held_out, reporter);
    const std::string& own = source.dataset.fingerprint();
    ordered.push_back({digest(fmt::format("{} {}", own, job.data.eval_fraction)), &source.sampler});
    weights.push_back(listed[i].weight.value_or(1));
    token_count_ += source.sampler.counts().tokens;
    fingerprint_ = i == 0 ? own : digest(fingerprint_ + own);
  }
  const bool is_weighted = part == Part::train && std::ranges::any_of(listed, [](const auto& entry) {
                             return entry.weight.has_value();
                           });
  order_.emplace(std::move(ordered), is_weighted ? weights : std::vector<double>(), reporter);
  if (is_weighted || job.data.eval_fraction > 0)
    fingerprint_ = digest(fmt::format("{} {} {} {}", fingerprint_, is_weighted, fmt::join(weights, " "),
                                      job.data.eval_fraction));
  if (options.drops_long_rows) fingerprint_ = digest(fingerprint_ + " without long rows");
}

double Samples::tokens_per_sequence() const {
  double tokens = 0;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const data::Sampler& sampler = sources_[i].sampler;
    tokens += order_->share_of(i) * static_cast<double>(sampler.counts().tokens) /
              static_cast<double>(sampler.sequences_per_epoch());
  }
  return tokens;
}

std::string Samples::describe() const {
  int64_t documents = 0;
  for (const Source& source : sources_) documents += source.sampler.counts().documents;
  return fmt::format("{} tokens in {}, {}", format_count(token_count_), count_of(documents, "document"),
                     count_of(sequences_per_epoch(), "sequence"));
}

Json::Array Samples::cut_rows() const {
  Json::Array cut;
  for (const Source& source : sources_) {
    const data::EpochCounts& counts = source.sampler.counts();
    const int64_t dropped = counts.dropped_as_long + counts.dropped_without_answer;
    if (counts.truncated + dropped == 0) continue;
    cut.emplace_back(Json::Object{{"path", source.path},
                                  {"rows", counts.documents + dropped},
                                  {"truncated", counts.truncated},
                                  {"dropped", dropped}});
  }
  return cut;
}

void Samples::report_sources(int64_t position, Reporter& reporter) const {
  const std::vector<double> progress = order_->progress_of_sources(position);
  for (size_t i = 0; i < sources_.size() && sources_.size() > 1; ++i) {
    const data::Sampler& sampler = sources_[i].sampler;
    const double epochs = progress[i] / static_cast<double>(sampler.sequences_per_epoch());
    const double tokens = std::min(0x1p62, epochs * static_cast<double>(sampler.counts().tokens));
    reporter.fact("source",
                  fmt::format("{}: {:.3g}% of the sequences, {} tokens, {:.3g} epochs", sources_[i].path,
                              100 * order_->share_of(i), format_count(static_cast<int64_t>(tokens)), epochs));
  }
}

}  // namespace strata::engine
