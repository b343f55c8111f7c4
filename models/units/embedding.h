#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/model.h"

namespace strata::models {

// Rows of a frozen table that LoRA trains. They take the place of the table's own, and have a group of their
// own. A rank has those of its part of the table.
struct TrainedRows {
  struct Run {
    Range ids;
    int64_t first_row = 0;  // in `view`
  };

  int group = 0;
  ParameterView view;
  std::vector<Run> runs;  // of consecutive ids, each of which takes one kernel
};

// An [entries, width] matrix in a group of its own, so that the embedding and the head can share it. Ranks
// split it by rows.
struct Table {
  int group = 0;
  ParameterView view;         // with rows of zeros up to a size that products are fast at
  std::optional<Range> held;  // this rank's entries, if it has not all
  std::optional<TrainedRows> trained;

  // Adds the groups to `model`.
  static Table declare(const std::string& module, int64_t entries, float deviation, Model& model);
};

struct EmbeddingSpec {
  Table tokens;
  std::optional<Table> positions;  // if they are learned
  int32_t padding_id = -1;         // as in transformers, looking this token up does not train its row
  float scale = 1;
};

// output = scale * tokens[id] + positions[position]
class Embedding : public Unit {
 public:
  Embedding(const EmbeddingSpec& spec, const Model& model);

  UnitCost cost(const BatchShape& shape) const override;
  void forward(const UnitContext& context) const override;
  void backward_weights(const UnitContext& context) const override;

 private:
  EmbeddingSpec spec_;
  ActivationLayout layout_;
  Activation whole_;  // for the whole output, or its gradient
};

}  // namespace strata::models
