#pragma once

#include <optional>
#include <string>

#include "models/model.h"

namespace strata {

// A [vocabulary, width] matrix in a group of its own, so that the embedding and the head can share it.
struct TokenTable {
  int group = 0;
  Slot slot;  // with rows of zeros up to a size that products are fast at

  // Adds the group to `model`.
  static TokenTable declare(const std::string& name, float deviation, Model& model);
};

struct EmbeddingSpec {
  TokenTable tokens;
  std::optional<Parameter> positions;  // [positions, width], if they are learned
  int32_t padding_id = -1;             // as in transformers, looking this token up does not train its row
};

// output = tokens[id] + positions[position]
class Embedding : public Unit {
 public:
  Embedding(const EmbeddingSpec& spec, Model& model);

  UnitCost cost(const BatchShape& shape) const override;
  void forward(const UnitContext& context) const override;
  void backward_weights(const UnitContext& context) const override;

 private:
  std::vector<int> groups_;
  Slot tokens_, positions_;
  int32_t padding_id_;
};

}  // namespace strata
