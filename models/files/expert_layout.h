#pragma once

// Where files hold each expert's tensors: those of a model in the forms of ExpertsSpec::Files, and those of
// an adapter as PEFT stacks them.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/range.h"
#include "models/parameter.h"

namespace strata::models {

using ExpertFiles = ExpertsSpec::Files;

// What follows the name of a layer's experts in those of their two modules.
constexpr std::string_view kGateUp = ".gate_up_proj";
constexpr std::string_view kDown = ".down_proj";

// What PEFT adds to the experts' name for the first of those, if both have adapters.
constexpr std::string_view kInnerAdapter = ".base_layer";

// Some rows of a parameter, within a tensor of a file.
struct StoredPart {
  std::string tensor;
  std::vector<int64_t> shape;  // of that tensor
  Range rows;

  // The part's element (row, column) is the tensor's first + row * row_stride + column * column_stride.
  int64_t first = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  // If its elements are not neighbours: the run of the tensor's that it fills together with other parts.
  Range block;

  // Calls visit(its index in the part, that in the tensor) for each of those elements of the part. It takes
  // a few rows at a time by columns, which keeps a transposition in the cache.
  void for_each_element(Range elements, int64_t row_length, const auto& visit) const {
    constexpr int64_t kRows = 16;
    for (int64_t top = elements.first / row_length; top * row_length < elements.end(); top += kRows) {
      for (int64_t column = 0; column < row_length; ++column) {
        for (int64_t row = top; row < top + kRows; ++row) {
          if (const int64_t own = row * row_length + column; elements.holds(own))
            visit(own, first + row * row_stride + column * column_stride);
        }
      }
    }
  }
};

class ExpertLayout {
 public:
  // `parameters` have all of a layer's experts.
  explicit ExpertLayout(const std::vector<Parameter>& parameters);

  // In the order of their rows. None for a parameter that is no expert's.
  std::vector<StoredPart> parts_of(const Parameter& parameter, ExpertFiles form) const;

 private:
  struct Layer {
    int64_t experts = 0;
    bool adapts_down = false;
  };

  std::map<std::string, Layer> layers_;  // by ExpertsSpec::name
};

// Mixtral's files have a name of their own for the module around the experts and the router.
std::string name_in_files(std::string name, ExpertFiles form);
std::string name_in_memory(std::string name, ExpertFiles form);

// As checkpoints record it.
std::string_view name_of_form(ExpertFiles form);
std::optional<ExpertFiles> form_named(std::string_view name);

}  // namespace strata::models
