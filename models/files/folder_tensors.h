#pragma once

// The tensors of a folder as a folder of floats would have them: each quantized one is joined with its
// scales.

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/files/quantized_tensor.h"
#include "models/files/weight_files.h"

namespace strata::models {

struct FolderTensor {
  // If it is quantized, this has no offset, and the dtype of NF4's state or else of the folder's floats. Its
  // shape is that of the codes' order, which for MXFP4 is [experts, outputs, inputs].
  StoredTensor stored;
  const File* file = nullptr;
  std::shared_ptr<const QuantizedTensor> quantized;

  // Elements [first, first + values.size()), if it holds floats or is quantized.
  void read(int64_t first, std::span<float> values) const;
};

// They point into `files`. Only headers and NF4's states are read. Another quantization than NF4, MXFP4 and
// FP8, a missing part of one, or parts that disagree, are an InputError.
std::vector<FolderTensor> list_folder_tensors(const std::vector<WeightFile>& files);

// For the message that refuses a config's quantization. Nothing if the folder's weights are not at hand.
std::optional<std::string> first_quantized_tensor(const std::filesystem::path& folder);

}  // namespace strata::models
