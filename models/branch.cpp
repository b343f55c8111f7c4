#include "models/branch.h"

#include "models/layers/mlp.h"
#include "models/layers/self_attention.h"

namespace strata::models {

BranchSpec attention_branch(const AttentionSpec& spec, const std::optional<Rope>& rope) {
  return {.body = [=](Model& model, UnitGroups& groups, ActivationLayout& layout) {
    return std::make_unique<SelfAttention>(spec, rope, model, groups, layout);
  }};
}

BranchSpec mlp_branch(const MlpSpec& spec) {
  return {.body = [=](Model& model, UnitGroups& groups, ActivationLayout& layout) {
    return std::make_unique<Mlp>(spec, model.width, groups, layout);
  }};
}

std::vector<BranchSpec> pre_norm_branches(const BlockSpec& block, const std::optional<Rope>& rope) {
  std::vector branches = {attention_branch(block.attention, rope), mlp_branch(block.mlp)};
  branches[0].before = block.attention_norm;
  branches[1].before = block.mlp_norm;
  return branches;
}

}  // namespace strata::models
