#pragma once

#include <optional>
#include <string>

#include "models/model.h"

namespace strata {

// An [entries, width] matrix in a group of its own, so that the embedding and the head can share it. Ranks
// split it by rows.
struct Table {
  int group = 0;
  Slot slot;                  // with rows of zeros up to a size that products are fast at
  std::optional<Range> held;  // this rank's entries, if it has not all

  // Adds the group to `model`.
  static Table declare(const std::string& name, int64_t entries, float deviation, Model& model);
};

struct EmbeddingSpec {
  Table tokens;
  std::optional<Table> positions;  // if they are learned
  int32_t padding_id = -1;         // as in transformers, looking this token up does not train its row
};

// output = tokens[id] + positions[position]
class Embedding : public Unit {
 public:
  Embedding(const EmbeddingSpec& spec, const Model& model);

  UnitCost cost(const BatchShape& shape) const override;
  void forward(const UnitContext& context) const override;
  void backward_weights(const UnitContext& context) const override;

 private:
  EmbeddingSpec spec_;
  ActivationLayout layout_;
  Activation whole_;  // room for the whole output, or its gradient
};

}  // namespace strata
