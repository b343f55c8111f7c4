#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "data/sampler.h"
#include "engine/setup/inputs.h"
#include "engine/setup/sample_order.h"

namespace strata::engine {

// The job's data.date; else that of the checkpoint, or of the run in its folder; else today. Nothing if no
// chat template asks.
Auto<std::chrono::year_month_day> resolve_date(const Job& job, const ModelInputs& inputs,
                                               const checkpoint::Manifest* checkpoint = nullptr);

// The sources of data.train, whether it is a list or not.
std::vector<Job::Data::Source> training_sources(const Job& job);

// Those, and then the further ones of its phases.
std::vector<Job::Data::Source> sources_of_all_phases(const Job& job);

// The sets of data.eval. If that is one path, the set has no name.
std::vector<Job::Data::HeldOut> held_out_sets(const Job& job);

// A job's datasets, each opened once, when it is first asked for. They do not depend on the sequence length.
class Datasets {
 public:
  // Keeps references to the last three. `job` has its date resolved.
  Datasets(Job job, const ModelInputs& inputs, const Environment& environment, Reporter& reporter)
      : job_(std::move(job)),
        sources_(sources_of_all_phases(job_)),
        inputs_(inputs),
        environment_(environment),
        reporter_(reporter) {}

  const std::vector<Job::Data::Source>& sources() const { return sources_; }  // of all phases
  const std::vector<data::Dataset>& train();                                  // one for each of those
  const std::vector<data::Dataset>& eval();                                   // one for each held-out set

  // Among those, of a phase's source that is at this place in its own list.
  size_t number_of(const Job::Data::Source& source, size_t place) const;

  // After the tokenizer has changed.
  void close() {
    train_.clear();
    eval_.clear();
  }

 private:
  data::Dataset open(const Job::Data::Source& source, data::DataUse use) const;

  Job job_;
  std::vector<Job::Data::Source> sources_;
  const ModelInputs& inputs_;
  const Environment& environment_;
  Reporter& reporter_;
  std::vector<data::Dataset> train_, eval_;
};

// Datasets with their order. `job` has its sequence length resolved.
class Samples {
 public:
  enum class Part : uint8_t { train, eval };

  struct Source {
    Source(std::string name, data::Dataset opened, const data::SamplerOptions& options, Reporter& reporter)
        : path(std::move(name)), dataset(std::move(opened)), sampler(dataset, options, &reporter) {}

    std::string path;
    data::Dataset dataset;
    data::Sampler sampler;
  };

  // Keeps a reference to `reporter`. `set` is among those of data.eval.
  Samples(const Job& job, Part part, Datasets& datasets, Reporter& reporter, size_t set = 0);
  Samples(const Samples&) = delete;
  Samples& operator=(const Samples&) = delete;

  const std::deque<Source>& sources() const { return sources_; }
  // Of the sources, their weights and their split.
  const std::string& fingerprint() const { return fingerprint_; }
  int64_t token_count() const { return token_count_; }
  int64_t sequences_per_epoch() const { return order_->sequences_per_epoch(); }

  SampleOrder& order() { return *order_; }
  const SampleOrder& order() const { return *order_; }

  double tokens_per_sequence() const;  // on average

  std::string describe() const;

  // For a blend: what each source gives to the samples before this position.
  void report_sources(int64_t position, Reporter& reporter) const;

  // For events.jsonl: each source's rows that are truncated or dropped.
  Json::Array cut_rows() const;

 private:
  std::deque<Source> sources_;
  std::optional<SampleOrder> order_;
  std::string fingerprint_;
  int64_t token_count_ = 0;
};

struct HeldOutSet {
  std::string name;
  std::unique_ptr<Samples> samples;
};

}  // namespace strata::engine
