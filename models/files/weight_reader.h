#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "core/reporter.h"
#include "models/parameter.h"

namespace strata {

// The safetensors weights of a Hugging Face folder, matched with a model's parameters.
class WeightReader {
 public:
  // Reads and checks the headers only. A missing, misshapen or unexpected tensor is an InputError.
  WeightReader(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
               const FileNaming& naming, Reporter& reporter);

  // The dtype that most of the elements are stored in.
  DType stored_dtype() const;

  // Elements [first, first + values.size()) of the parameter as it lies in memory. For a matrix that is
  // stored transposed, both ends fall on whole rows.
  void read(const Parameter& parameter, int64_t first, std::span<float> values) const;
};

}  // namespace strata
