#pragma once

// What a folder holds beside the model that is trained, and an export must have too: a wrapper's vision and
// audio towers, the weights for multi-token prediction, and the processor's files.

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "models/files/weight_files.h"
#include "models/parameter.h"

namespace strata::models {

struct QuantizedTensor;

// Of any dtype and rank. Its bytes are not interpreted, unless it is quantized: then `stored` and `read_at`
// are those of its decoded floats.
struct CarriedTensor {
  StoredTensor stored;
  std::shared_ptr<const File> file;  // keeps the files of its scales open too
  std::shared_ptr<const QuantizedTensor> quantized;

  void read_at(int64_t offset, void* into, int64_t bytes) const;  // whole elements
};

struct Carried {
  Spelling spelling;  // of the other tensors in the same files
  std::vector<CarriedTensor> tensors;
  ExpertsSpec::Files experts = ExpertsSpec::Files::separate;  // how those files hold the model's

  int64_t bytes() const;

  // Of the tensors' names, dtypes, shapes and bytes, whatever files hold them. Empty if there are none.
  std::string digest() const;
};

// All the tensors of one safetensors file.
std::vector<CarriedTensor> open_carried_tensors(const std::filesystem::path& path);

constexpr char kProcessorTemplateName[] = "chat_template.json";
constexpr char kTekkenName[] = "tekken.json";
constexpr const char* kProcessorFileNames[] = {"preprocessor_config.json", "processor_config.json",
                                               "video_preprocessor_config.json", kProcessorTemplateName,
                                               kTekkenName};

// The contents of those that the folder has, by name.
std::map<std::string, std::string> read_processor_files(const std::filesystem::path& folder);

}  // namespace strata::models
