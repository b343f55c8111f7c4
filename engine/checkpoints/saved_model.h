#pragma once

// A checkpoint as a model to start from.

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

}  // namespace strata::engine
