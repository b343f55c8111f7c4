#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/reporter.h"
#include "models/files/carried.h"
#include "models/files/expert_layout.h"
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
  // stored_transposed, both ends fall on whole rows. Safe from several threads at once.
  void read(const Parameter& parameter, int64_t first, std::span<float> values) const;

 private:
  struct Location {
    const File* file = nullptr;
    const StoredTensor* tensor = nullptr;

    DType dtype() const;
    void read(int64_t first, std::span<float> values) const;  // in the file's order
  };

  // The StoredPart::block that was read last, so that its other parts need not read it again.
  struct Block {
    std::mutex mutex;
    const StoredTensor* tensor = nullptr;
    Range elements;
    std::vector<float> values;
  };

  using Shapes = std::map<std::string, std::vector<int64_t>>;  // of tensors, by name

  void locate_tensors(const Shapes& wanted, const FileNaming& naming);
  void choose_parts(const Parameter& parameter, const ExpertLayout& layout, const FileNaming& naming);
  void check_whole(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                   const ExpertLayout& layout) const;
  void read_part(const StoredPart& part, int64_t row_length, int64_t first, std::span<float> values) const;
  void resolve_tie(const FileNaming& naming);

  std::shared_ptr<const std::vector<WeightFile>> files_;
  Carried carried_;
  std::map<std::string, Location> locations_;             // by plain name; they point into files_
  std::map<std::string, std::vector<StoredPart>> parts_;  // of the experts' parameters
  std::shared_ptr<Block> block_ = std::make_shared<Block>();
};

}  // namespace strata::models
