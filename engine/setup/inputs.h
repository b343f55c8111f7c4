#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/reader.h"
#include "data/tokenizer.h"
#include "engine/environment.h"
#include "engine/setup/carried_record.h"
#include "engine/setup/starting_adapter.h"
#include "engine/setup/stop_tokens.h"
#include "engine/setup/stored_weights.h"
#include "job/job.h"
#include "models/model.h"
#include "parallel/plan.h"

namespace strata::engine {

// How `train` starts.
struct RunStart {
  const checkpoint::Manifest* earlier = nullptr;  // the checkpoint that it goes on from, if any
};

// What a job's `model` section names. Weights are not fetched until they are asked for, so that a job that
// cannot run is refused before a long download.
class ModelInputs {
 public:
  // The model before model.rope_scaling, which a run may change and still be the same run.
  struct Unscaled {
    Json config;
    std::shared_ptr<const Architecture> architecture;
  };

  ModelInputs(const Job& job, const Environment& environment, Reporter& reporter,
              std::optional<RunStart> start = {}, Purpose purpose = Purpose::train);

  const Model& model() const { return model_; }
  const Unscaled& unscaled() const { return unscaled_; }
  const data::Tokenizer* tokenizer() const { return tokenizer_.get(); }  // null if there is none
  const std::filesystem::path& folder() const { return folder_; }        // empty for random weights
  std::string lasting_source() const;  // model.from, as it can be found from any folder
  bool has_adapter_tokenizer() const { return has_adapter_tokenizer_; }

  // The model's own, if the job or its adapter replaces it and Strata can read it. Else null.
  std::unique_ptr<data::Tokenizer> original_tokenizer() const;
  ServingConfigs serving_configs(const Job& job) const;

  void set_chat_template(std::string source);

  // For serving_configs to name, beside those of the model and of its template.
  void add_stop_tokens(std::vector<int32_t> ids) { stop_tokens_ = std::move(ids); }

  // Makes the model train the rows of these tokens too, beside its adapters.
  void train_tokens(const std::vector<int32_t>& ids);
  const std::vector<int32_t>& trained_tokens() const { return trained_tokens_; }

  // Whether `train` takes the whole model from its own checkpoint, and nothing from model.from.
  bool is_from_own_checkpoint() const { return is_from_own_checkpoint_; }

  // Downloads the weights if need be, and checks their headers. Nothing for random weights, or in that case.
  std::optional<InitialWeights> open_weights(Reporter& reporter) const;

  // What the source's folder holds beside the model. The first reads all those tensors, for their digest.
  CarriedSource open_carried(Reporter& reporter) const;
  std::map<std::string, std::string> processor_files(Reporter& reporter) const;

  // The weights that a run starts from: those of `weights` and of model.lora.from, and the rest at random.
  models::ReadParameter initial_weights(const Job& job, const std::optional<InitialWeights>& weights) const;

  // "gpt2, 124.4M parameters, ..."
  std::string describe() const;

 private:
  void find_folder(const Job& job, std::optional<RunStart> start, Reporter& reporter);
  void find_tokenizer(const Job& job, const checkpoint::Manifest* earlier, Reporter& reporter);
  bool is_on_hub() const;

  std::string source_;
  models::HubSettings hub_;
  std::filesystem::path folder_;
  std::filesystem::path config_folder_;             // empty for a config in the job
  std::shared_ptr<checkpoint::Reader> checkpoint_;  // if the source is one
  bool is_from_own_checkpoint_ = false;
  bool has_adapter_tokenizer_ = false;
  bool replaces_tokenizer_ = false;
  bool replaces_template_ = false;
  std::unique_ptr<data::Tokenizer> tokenizer_;
  Model model_;
  Unscaled unscaled_;
  std::optional<StartingAdapter> adapter_;
  std::vector<int32_t> trained_tokens_, stop_tokens_;
  mutable std::optional<InitialWeights> weights_;  // once they are open
};

// The job's data.sequence_length, which is refused beyond the model's positions.
int64_t resolve_sequence_length(const Job& job, const Model& model, Reporter& reporter);

// The job's `threads`, or all usable cores.
int thread_count(const Job& job);

}  // namespace strata::engine
