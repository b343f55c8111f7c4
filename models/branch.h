#pragma once

// A block is a list of residual branches. A family names its layers in a BlockSpec, and a lowering arranges
// them.

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "models/layers/rope.h"
#include "strata/family.h"

namespace strata::models {

struct Model;
class ActivationLayout;
class Sublayer;
class UnitGroups;

// output = input + after(body(before(input)))
struct BranchSpec {
  std::optional<NormSpec> before, after;
  std::function<std::unique_ptr<Sublayer>(Model&, UnitGroups&, ActivationLayout&)>
      body;  // builds one rank's share
};

BranchSpec attention_branch(const AttentionSpec& spec, const std::optional<Rope>& rope);
BranchSpec mlp_branch(const MlpSpec& spec);

// `rope` is what the config describes.
using Lowering = std::vector<BranchSpec> (*)(const BlockSpec& block, const std::optional<Rope>& rope);

// Attention and then the MLP, each with its norm before it.
std::vector<BranchSpec> pre_norm_branches(const BlockSpec& block, const std::optional<Rope>& rope);

}  // namespace strata::models
