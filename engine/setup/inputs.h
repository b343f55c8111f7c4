#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "data/dataset.h"
#include "data/sampler.h"
#include "engine/environment.h"
#include "engine/job/job.h"
#include "models/files/weight_reader.h"
#include "models/model.h"

namespace strata {

// What a job's `model` section names. Weights are not fetched until they are asked for, so that a job that
// cannot run is refused before a long download.
class ModelInputs {
 public:
  ModelInputs(const Job& job, const Environment& environment, Reporter& reporter);

  const Model& model() const { return model_; }
  const Tokenizer* tokenizer() const { return tokenizer_.get(); }  // null if there is none
  const std::filesystem::path& folder() const { return folder_; }  // empty for random weights

  // Downloads the weights if need be, and checks their headers. Nothing for random weights.
  std::optional<WeightReader> open_weights(Reporter& reporter) const;

  // "gpt2, 124.4M parameters, ..."
  std::string describe() const;

 private:
  std::string source_;
  HubSettings hub_;
  std::filesystem::path folder_;
  std::unique_ptr<Tokenizer> tokenizer_;
  Model model_;
};

// The job's data.sequence_length, checked against the model's limit.
int64_t resolve_sequence_length(const Job& job, const Model& model, Reporter& reporter);

// A dataset with its order. `job` has its sequence length resolved.
class Samples {
 public:
  enum class Part : uint8_t { train, eval };

  Samples(const Job& job, Part part, const ModelInputs& inputs, const Environment& environment,
          Reporter& reporter);
  Samples(const Samples&) = delete;
  Samples& operator=(const Samples&) = delete;

  const Dataset& dataset() const { return dataset_; }
  int64_t sequences_per_epoch() const { return sampler_.sequences_per_epoch(); }

  // Samples [first, first + count). They stay valid until the next call.
  std::span<const Sequence> read(int64_t first, int64_t count);

  std::string describe() const;

 private:
  Dataset dataset_;
  Sampler sampler_;
  std::vector<Sequence> sequences_;
};

// The job's `threads`, or all usable cores.
int thread_count(const Job& job);

}  // namespace strata
