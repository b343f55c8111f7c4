#pragma once

// The model in a checkpoint: which it is, and how to start from it.

#include <string_view>
#include <vector>

#include "checkpoint/reader.h"
#include "models/files/model_writer.h"

namespace strata::engine {

// Refuses a checkpoint that lacks a tensor of one of these kinds for a parameter, or has it in another shape.
void check_tensors(const checkpoint::Manifest& manifest, const std::vector<models::Parameter>& parameters,
                   const std::vector<std::string_view>& kinds, std::string_view source);

// The files that hold no tensors, such as config.json.
std::vector<const checkpoint::StoredFile*> attachments_in(const checkpoint::Manifest& manifest);

// What `export.dtype: auto` is: one that rounds away no part of the weights that the run evaluated. Small
// updates vanish in 16 bits, so that is fp32, unless the run computed with just those bits.
DType lossless_dtype(DType source, DType precision, bool has_adapters);

// The dtype that the run would export its model in.
DType export_dtype_of(const checkpoint::Manifest& manifest);

// For one thread at a time. It keeps the reader alive.
models::ReadParameter weights_in(const std::shared_ptr<checkpoint::Reader>& reader);

// The text of checkpoint::Identity::model. A part that is empty or false is left out, as it is in the
// checkpoints of version 0.1.
struct ModelIdentity {
  static ModelIdentity parse(std::string text);
  std::string to_text() const;

  std::string start;            // the config, a sample of the weights, and LoRA's alpha
  std::vector<int32_t> tokens;  // what model.lora.train_tokens came to
  bool has_adapter_tokenizer = false;
  std::string base_digest;     // of all the weights that it started from, if any are frozen
  std::string carried_digest;  // of the tensors that its exports take from the source
};

}  // namespace strata::engine
