#include "models/branch.h"

#include <map>

#include "models/layers/gated_delta_net.h"
#include "models/layers/latent_attention.h"
#include "models/layers/layer_embeddings.h"
#include "models/layers/mixture.h"
#include "models/layers/mlp.h"
#include "models/layers/self_attention.h"
#include "models/layers/short_convolution.h"

namespace strata::models {
namespace {

std::unique_ptr<Sublayer> token_mixer(const BlockSpec& block, const BlockParts& parts) {
  if (block.latent_attention) return std::make_unique<LatentAttention>(*block.latent_attention, parts);
  if (block.gated_delta) return std::make_unique<GatedDeltaNet>(*block.gated_delta, parts);
  if (block.short_convolution) return std::make_unique<ShortConvolution>(*block.short_convolution, parts);
  return std::make_unique<SelfAttention>(block.attention, parts);
}

std::unique_ptr<Sublayer> channel_mixer(const BlockSpec& block, int64_t layer, const BlockParts& parts) {
  if (!block.experts) return std::make_unique<Mlp>(block.mlp, parts.model.width, parts.groups, parts.layout);
  if (block.experts->own_norms) return std::make_unique<NormedMixture>(block, layer, parts);
  return std::make_unique<Mixture>(block, layer, parts);
}

}  // namespace

// Parameters lie in their groups in the order of these calls, which stochastic rounding depends on.
std::vector<Branch> lower_block(int64_t block, const BlockParts& parts) {
  const Architecture& model = *parts.model.architecture;
  const BlockSpec& spec = model.blocks[block];
  const auto norm = [&](const std::optional<NormSpec>& own) {
    return own && !own->name.empty() ? std::optional(Norm(*own, model.width, parts.groups)) : std::nullopt;
  };
  const auto scale = static_cast<float>(spec.residual_scale);

  std::vector<Branch> branches;
  if (model.layer_embeddings && block == 0)
    branches.push_back({.body = std::make_unique<LayerProjection>(*model.layer_embeddings, parts)});
  branches.push_back(
      {norm(spec.attention_norm), token_mixer(spec, parts), norm(spec.after_attention_norm), scale});
  const bool has_own_norms = spec.experts && spec.experts->own_norms;
  branches.push_back({has_own_norms ? std::nullopt : norm(spec.mlp_norm), channel_mixer(spec, block, parts),
                      norm(spec.after_mlp_norm), scale});
  if (spec.layer_input) {
    branches.push_back({.body = std::make_unique<LayerInput>(*spec.layer_input,
                                                             model.layer_embeddings.value(), block, parts),
                        .after = norm(spec.layer_input->norm)});
  }
  return branches;
}

std::vector<SkipRoute> skip_routes(const Architecture& architecture) {
  const int64_t blocks = std::ssize(architecture.blocks);
  std::vector<SkipRoute> routes;
  if (const auto& embeddings = architecture.layer_embeddings) {
    SkipRoute& route =
        routes.emplace_back(SkipRoute{SkipRoute::Kind::layer_embeddings, 0, blocks * embeddings->width});
    for (int64_t block = 0; block < blocks; ++block)
      route.readers.push_back({block, {block * embeddings->width, embeddings->width}});
  }
  std::map<int64_t, std::vector<SkipRoute::Reader>> borrowers;
  for (int64_t block = 0; block < blocks; ++block) {
    const AttentionSpec& attention = architecture.blocks[block].attention;
    if (attention.keys_from)
      borrowers[*attention.keys_from].push_back({block, {0, attention.kv_heads * attention.head_size}});
  }
  for (const auto& [lender, readers] : borrowers) {
    for (const auto kind : {SkipRoute::Kind::keys, SkipRoute::Kind::values})
      routes.push_back({kind, lender, readers.front().columns.count, readers});
  }
  return routes;
}

}  // namespace strata::models
