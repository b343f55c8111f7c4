#include "models/assemble.h"

#include "models/units/block.h"
#include "models/units/head.h"

namespace strata::models {

Model assemble(const Model& origin, const TensorShare& share, const Tuning& tuning) {
  const Architecture& spec = *origin.architecture;
  Model model = {.family = origin.family,
                 .is_built_in = origin.is_built_in,
                 .architecture = origin.architecture,
                 .branches = origin.branches,
                 .config = origin.config,
                 .naming = {.optional_prefix = spec.optional_prefix},
                 .share = share,
                 .tuning = tuning,
                 .width = spec.width,
                 .layers = std::ssize(spec.blocks),
                 .vocabulary_size = spec.vocabulary_size,
                 .max_positions = spec.max_positions};
  const auto table = [&](const std::string& module, int64_t entries) {
    return Table::declare(module, entries, static_cast<float>(spec.deviation), model);
  };

  EmbeddingSpec embedding = {.tokens = table(spec.token_embedding, spec.vocabulary_size),
                             .padding_id = static_cast<int32_t>(spec.padding_id.value_or(-1))};
  if (!spec.position_embedding.empty())
    embedding.positions = table(spec.position_embedding, spec.max_positions);
  model.units.push_back(std::make_unique<Embedding>(embedding, model));

  for (size_t block = 0; block < spec.blocks.size(); ++block)
    model.units.push_back(
        std::make_unique<Block>(spec.blocks[block].name, origin.branches->at(block), model));

  if (spec.tied) {
    model.naming.tied_copy = "lm_head.weight";
    model.naming.tied_source = spec.token_embedding + ".weight";
  }
  const Table logits = spec.tied ? embedding.tokens : table("lm_head", spec.vocabulary_size);
  model.units.push_back(std::make_unique<Head>(spec.last_norm, logits, model));
  return model;
}

}  // namespace strata::models
