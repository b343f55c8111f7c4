#pragma once

#include "engine/setup/stored_weights.h"
#include "job/job.h"
#include "models/files/adapter.h"
#include "models/files/weight_reader.h"

namespace strata::engine {

// The adapter that model.lora.from names.
class StartingAdapter {
 public:
  // If the folder is gone and the run `resumes`, its own checkpoint describes the adapter, and has its
  // weights.
  StartingAdapter(const Job& job, bool resumes);

  const models::Lora& lora() const { return stored_.lora; }
  bool was_trained_on_nf4() const { return stored_.base.nf4; }
  std::string tokenizer_folder() const;  // empty if it has no tokenizer

  // Gives its modules the model's own names, in whichever class of `transformers` it was trained.
  void respell(const models::FileNaming& naming);

  // Checks its tensors against the model that it has been applied to.
  void match(const Model& model);

  // Refuses weights other than those it was trained on, where it can tell. It may fill in their digest.
  void check_base(const std::string& source, const Model& model, InitialWeights& weights) const;

  // After `match`. The second reads a token's trained row from `column` on, and is false if there is none.
  void read(const models::Parameter& parameter, int64_t first, std::span<float> values) const;
  bool read_row(const std::string& module, int32_t id, int64_t column, std::span<float> values) const;

 private:
  std::string key_;  // for messages
  std::filesystem::path folder_;
  models::StoredAdapter stored_;
  std::optional<models::WeightReader> weights_;
  int64_t width_ = 0;
};

}  // namespace strata::engine
