#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/reporter.h"
#include "models/files/carried.h"
#include "models/files/expert_layout.h"
#include "models/files/folder_tensors.h"
#include "models/parameter.h"

namespace strata::models {

// The safetensors weights of a Hugging Face folder, matched with a model's parameters. They may be
// quantized, which the tensors themselves tell.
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

  // The dtype that most of the elements that are not quantized are stored in.
  DType stored_dtype() const;

  // Elements [first, first + values.size()) of the parameter as it lies in memory. For a matrix that is
  // stored_transposed, both ends fall on whole rows. Safe from several threads at once.
  void read(const Parameter& parameter, int64_t first, std::span<float> values) const;

  // A ReadQuantized, as safe. It also gives nothing for what only `read` can decode: a part of an NF4 tensor,
  // or a matrix whose codes lie by columns.
  std::optional<QuantizedMatrix> read_quantized(const Parameter& parameter, int matrix) const;

 private:
  // The rows of a parameter that one quantized tensor holds: every `step`-th of its own, from `first` on.
  struct QuantizedRows {
    const QuantizedTensor* tensor = nullptr;
    Range rows;
    int64_t first = 0, step = 1;
  };

  // The StoredPart::block that was read last, so that its other parts need not read it again.
  struct Block {
    std::mutex mutex;
    std::string tensor;
    Range elements;
    std::vector<float> values;
  };

  using Shapes = std::map<std::string, std::vector<int64_t>>;  // of tensors, by name

  void locate_tensors(const Shapes& wanted, const std::set<std::string>& transposed,
                      const FileNaming& naming);
  void choose_parts(const Parameter& parameter, const ExpertLayout& layout, const FileNaming& naming);
  void check_whole(const std::filesystem::path& folder, const std::vector<Parameter>& parameters,
                   const ExpertLayout& layout) const;
  void read_part(const StoredPart& part, int64_t row_length, int64_t first, std::span<float> values) const;
  std::optional<QuantizedRows> quantized_rows(const StoredPart& part, int64_t row_length) const;
  void resolve_tie(const FileNaming& naming);

  std::shared_ptr<const std::vector<WeightFile>> files_;
  Carried carried_;
  std::map<std::string, FolderTensor> locations_;         // by plain name; they point into files_
  std::map<std::string, std::vector<StoredPart>> parts_;  // of the experts' parameters
  std::shared_ptr<Block> block_ = std::make_shared<Block>();
};

}  // namespace strata::models
