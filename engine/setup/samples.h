#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <span>
#include <string>

#include "data/blend.h"
#include "data/sampler.h"
#include "engine/setup/inputs.h"

namespace strata {

// The job's data.date; else that of the checkpoint, or of the run in its folder; else today. Nothing if no
// chat template asks.
Auto<std::chrono::year_month_day> resolve_date(const Job& job, const ModelInputs& inputs,
                                               const checkpoint::Manifest* checkpoint = nullptr);

// The sources of data.train, whether it is a list or not.
std::vector<Job::Data::Source> training_sources(const Job& job);

Dataset open_source(const Job::Data::Source& source, const Job& job, const ModelInputs& inputs,
                    const Environment& environment, Reporter& reporter, DataUse use = DataUse::training);

// Datasets with their order. `job` has its sequence length resolved.
class Samples {
 public:
  enum class Part : uint8_t { train, eval };

  struct Source {
    Source(std::string name, Dataset opened, const SamplerOptions& options)
        : path(std::move(name)), dataset(std::move(opened)), sampler(dataset, options) {}

    std::string path;
    Dataset dataset;
    Sampler sampler;
  };

  Samples(const Job& job, Part part, const ModelInputs& inputs, const Environment& environment,
          Reporter& reporter);
  Samples(const Samples&) = delete;
  Samples& operator=(const Samples&) = delete;

  const std::deque<Source>& sources() const { return sources_; }
  const std::string& fingerprint() const {
    return fingerprint_;
  }  // of the sources, their weights and their split
  int64_t token_count() const { return token_count_; }
  int64_t sequences_per_epoch() const { return sequences_per_epoch_; }  // of all sources together

  double share_of(size_t source) const;  // of the sequences
  double tokens_per_sequence() const;    // on average

  // Samples [first, first + count). They stay valid until the next call.
  std::span<const Sequence> read(int64_t first, int64_t count);

  std::string describe() const;

  // For a blend: what each source gives to the first `sequences` samples.
  void report_sources(int64_t sequences, Reporter& reporter) const;

 private:
  std::deque<Source> sources_;
  std::optional<Blend> blend_;
  std::string fingerprint_;
  int64_t token_count_ = 0;
  int64_t sequences_per_epoch_ = 0;
  std::vector<Sequence> sequences_;
};

}  // namespace strata
