#pragma once

// Where a model's weights are read from. Both kinds of source give those of the plain model, without
// adapters.

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/reader.h"
#include "models/files/hub.h"
#include "models/files/model_writer.h"
#include "models/files/quantized_matrix.h"
#include "models/model.h"

namespace strata::engine {

struct InitialWeights {
  models::ReadParameter read;  // for one thread at a time
  DType stored_dtype = DType::f32;
  std::string digest;               // weights_digest, if it has been taken
  models::Carried carried;          // of a folder; for a checkpoint, see open_saved_carried
  models::ReadQuantized quantized;  // of a folder
};

// The same values, but after model.quantize.
models::ReadParameter as_computed_with(const InitialWeights& weights, const Model& model, int threads);

// Of every value of the plain model, whatever files and dtype hold it.
std::string weights_digest(const Model& model, const models::ReadParameter& read);

// The same in parts: digest_of_tensors takes the results for all `parts`, joined in any order.
std::string tensor_digests(const Model& model, const models::ReadParameter& read, int part, int parts);
std::string digest_of_tensors(std::string_view digests);

// A checkpoint holds no frozen tensors. If its model has some, this file in it says where they are.
constexpr char kTuningName[] = "tuning.json";

struct SavedTuning {
  models::Tuning tuning;
  std::string base;         // a folder, a checkpoint or a Hub id; empty for random weights
  int64_t seed = 0;         // of those
  std::string base_digest;  // empty for those, and in the checkpoints of version 0.1
};

std::string to_text(const SavedTuning& saved);
std::optional<SavedTuning> tuning_in(checkpoint::Reader& reader, const std::string& source);

// Of a Hugging Face folder or a Hub id.
InitialWeights open_stored_weights(const std::string& source, const Model& model,
                                   const models::HubSettings& hub, Reporter& reporter);

// Of a checkpoint, with its adapters merged in. A base that has changed since is an InputError. `depth`
// counts the checkpoints that have this one for their base.
InitialWeights open_saved_weights(const std::shared_ptr<checkpoint::Reader>& reader,
                                  const std::string& source, const Model& model,
                                  const models::HubSettings& hub, Reporter& reporter, int depth = 0);

}  // namespace strata::engine
