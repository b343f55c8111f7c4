#pragma once

#include "core/ranks.h"
#include "engine/folder_rest.h"
#include "engine/setup/inputs.h"

namespace strata::engine {

// The model that a run starts from. Neither checkpoints nor adapters hold frozen weights, so a run with some
// depends on it for good: it records a digest of every weight, and keeps a copy in its own folder where the
// original cannot be relied on.
class RunBase {
 public:
  // All ranks. Refuses a base other than that of `earlier`, the checkpoint to go on from. Keeps references to
  // `job` and `inputs`.
  RunBase(const Job& job, const ModelInputs& inputs, std::optional<InitialWeights> weights,
          const checkpoint::Manifest* earlier, Ranks& ranks);

  const std::string& name() const { return name_; }      // as PEFT finds it; empty for random weights
  const std::string& digest() const { return digest_; }  // empty unless the run depends on it
  const ServingConfigs& configs() const { return configs_; }
  const FolderRest& rest() const { return rest_; }

  // Copies the carried tensors, and a base that belongs to another run. The run folder is claimed.
  void keep(Reporter& reporter);

  // The weights that the run has trained with. If the files no longer hold them, it first makes a copy: of
  // those that it has open, or else of `in_memory`.
  models::ReadParameter frozen_weights(const models::ReadParameter& in_memory, Reporter& reporter);

 private:
  bool is_intact(const std::function<InitialWeights()>& open) const;
  void publish_copy(const std::function<void(const std::filesystem::path& folder)>& write_weights);
  void write_copy(const models::ReadParameter& read);

  const Job& job_;
  const ModelInputs& inputs_;
  std::optional<InitialWeights> weights_;
  std::filesystem::path folder_;
  bool starts_over_;
  std::string name_, digest_;
  ServingConfigs configs_;
  FolderRest rest_;
};

}  // namespace strata::engine
