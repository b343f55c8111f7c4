#pragma once

// Makes the quantized matrices that a model's groups ask for.

#include <optional>
#include <string>
#include <vector>

#include "models/files/model_writer.h"
#include "models/files/quantized_matrix.h"

namespace strata::models {

// One of a parameter's Parameter::matrices in NF4, with double quantization, by bitsandbytes' rules. A weight
// that is not finite is an InputError, and so is a matrix that was trained from NF4 and would return to it.
QuantizedMatrix quantize_to_nf4(const Parameter& parameter, int matrix, const ReadParameter& read,
                                int threads);

// For one thread at a time. It holds one matrix.
class Quantizer {
 public:
  // `stored` may be empty. Without `to_nf4`, files that lack the format are an InputError.
  Quantizer(ReadParameter floats, ReadQuantized stored, bool to_nf4, int threads)
      : floats_(std::move(floats)), stored_(std::move(stored)), to_nf4_(to_nf4), threads_(threads) {}

  // In the parameter's own Parameter::quantization. Valid until the next call.
  const QuantizedMatrix& operator()(const Parameter& parameter, int matrix);

  // The values that a job with model.quantize: nf4 computes with, whichever format of 4 bits they are in.
  void decode(const Parameter& parameter, int64_t first, std::span<float> values);

 private:
  const QuantizedMatrix& load(const Parameter& parameter, int matrix);

  ReadParameter floats_;
  ReadQuantized stored_;
  bool to_nf4_;
  int threads_;
  std::pair<std::string, int> held_name_;
  std::optional<QuantizedMatrix> held_;
};

// Reads those of `parameters` that are quantized as Quantizer::decode does, and any other as `floats` does.
ReadParameter through_nf4(const std::vector<Parameter>& parameters, const ReadParameter& floats,
                          const ReadQuantized& stored, int threads);

}  // namespace strata::models
