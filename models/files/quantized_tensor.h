#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/file.h"
#include "core/range.h"
#include "models/files/quantized_matrix.h"
#include "models/files/safetensors.h"

namespace strata::models {

struct TensorInFile {
  const File* file = nullptr;
  const StoredTensor* tensor = nullptr;

  // Elements [first, first + values.size()) of a tensor of floats.
  void read_floats(int64_t first, std::span<float> values) const;
  std::vector<uint8_t> read_bytes(Range bytes) const;
};

// A matrix or a stack of them, as files hold it: a tensor of codes, and those that say what they stand for.
// Their shapes have been checked. Reading is safe from several threads at once, and a scale or a code that
// gives no finite weight is an InputError.
struct QuantizedTensor {
  Quantization format = Quantization::nf4;
  DType decoded_as = DType::f32;
  int64_t rows = 0, columns = 0;  // all of a stack's rows, in the order of the codes
  TensorInFile codes, scales;

  // Of NF4's double quantization.
  TensorInFile nested_map, nested_scales;
  float nested_offset = 0;

  // FP8's scales are a grid for every so many rows. A grid of one scale may span more than a block.
  struct Grid {
    int64_t matrix_rows = 0;
    int64_t rows = 1, columns = 1;
  } grid;

  // Elements [first, first + values.size()), in the order of the codes.
  void decode(int64_t first, std::span<float> values) const;

  // The matrix of every `step`-th row from `first_row` on. In NF4, that is the whole tensor.
  QuantizedMatrix read_matrix(int64_t first_row, int64_t step, int64_t count) const;
};

}  // namespace strata::models
