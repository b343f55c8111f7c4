#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <span>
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

// A job's datasets, each opened once, when it is first asked for. They do not depend on the sequence length.
class Datasets {
 public:
  // Keeps references to the last three. `job` has its date resolved.
  Datasets(Job job, const ModelInputs& inputs, const Environment& environment, Reporter& reporter)
      : job_(std::move(job)), inputs_(inputs), environment_(environment), reporter_(reporter) {}

  const std::vector<data::Dataset>& train();  // one for each source
  const data::Dataset& eval();                // of data.eval

  // After the tokenizer has changed.
  void close() {
    train_.clear();
    eval_.reset();
  }

  const std::filesystem::path& cache_folder() const { return environment_.cache_folder; }

 private:
  data::Dataset open(const Job::Data::Source& source, data::DataUse use) const;

  Job job_;
  const ModelInputs& inputs_;
  const Environment& environment_;
  Reporter& reporter_;
  std::vector<data::Dataset> train_;
  std::optional<data::Dataset> eval_;
};

// Datasets with their order. `job` has its sequence length resolved.
class Samples {
 public:
  enum class Part : uint8_t { train, eval };

  struct Source {
    Source(std::string name, data::Dataset opened, const data::SamplerOptions& options)
        : path(std::move(name)), dataset(std::move(opened)), sampler(dataset, options) {}

    std::string path;
    data::Dataset dataset;
    data::Sampler sampler;
  };

  Samples(const Job& job, Part part, Datasets& datasets, Reporter& reporter);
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

  // Samples [first, first + count). They stay valid until the next call.
  std::span<const Sequence> read(int64_t first, int64_t count);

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
  std::vector<Sequence> sequences_;
};

}  // namespace strata::engine
