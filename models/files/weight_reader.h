#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/reporter.h"
#include "models/files/carried.h"
#include "models/parameter.h"

namespace strata::models {

// The safetensors weights of a Hugging Face folder, matched with a model's parameters.
class WeightReader {
 public:
  // Checks the headers, and reads no weights but a tied head that is stored twice. A missing, misshapen or
  // unexpected tensor is an InputError.
  WeightReader(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
               const FileNaming& naming, Reporter& reporter);

  // The same, for files of that folder that are already open.
  WeightReader(const std::filesystem::path& folder, std::vector<WeightFile> files,
               const std::vector<Parameter>& parameters, const FileNaming& naming);

  // The tensors that `naming` lets pass, and how the others are spelt. They outlive the reader.
  const Carried& carried() const { return carried_; }

  // The dtype that most of the elements are stored in.
  DType stored_dtype() const;

  // Elements [first, first + values.size()) of the parameter as it lies in memory. For a matrix that is
  // stored transposed, both ends fall on whole rows. Safe from several threads at once.
  void read(const Parameter& parameter, int64_t first, std::span<float> values) const;

 private:
  struct Location {
    const File* file = nullptr;
    const StoredTensor* tensor = nullptr;

    DType dtype() const;
    void read(int64_t first, std::span<float> values) const;  // in the file's order
  };

  void locate_tensors(const std::vector<Parameter>& parameters, const FileNaming& naming);
  void resolve_tie(const FileNaming& naming);

  std::shared_ptr<const std::vector<WeightFile>> files_;
  Carried carried_;
  std::map<std::string, Location> locations_;  // by parameter name; they point into files_
};

}  // namespace strata::models
