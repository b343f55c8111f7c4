// What the families with experts read and name alike.

#include "core/expert_ops.h"
#include "models/families/families.h"

namespace strata::models {

ExpertsSpec read_experts(const ConfigReader& config, const ExpertKeys& keys, const Architecture& model) {
  constexpr int64_t kMost = ops::RouterPolicy::kMostExperts;
  const bool has_alias = !keys.count_alias.empty() && config.find(keys.count_alias) != nullptr;
  const std::string_view count_key = has_alias ? keys.count_alias : keys.count;
  const int64_t count = config.size(count_key, keys.default_count, kMost);
  if (config.size(keys.count, count, kMost) != count) {
    throw config.error(keys.count,
                       fmt::format("differs from {}, which means the same. Keep one of the two.", count_key));
  }
  const int64_t chosen = config.size(keys.chosen);
  if (chosen > std::min(count, ops::RouterPolicy::kMostChosen)) {
    throw config.error(keys.chosen, fmt::format("is {}, but {} is {}. Use at most {}.", chosen, count_key,
                                                count, std::min(count, ops::RouterPolicy::kMostChosen)));
  }
  return {.count = count,
          .hidden_width = config.size(keys.width, {}, kMaxWidth),
          .activation = model.blocks.front().mlp.activation,
          .deviation = model.deviation,
          .router = {.logits = {.deviation = model.deviation}, .chosen = chosen}};
}

void add_experts(ExpertsSpec experts, const std::string& router, BlockSpec& block) {
  experts.name = block.name + ".mlp.experts";
  experts.router.logits.names = {block.name + ".mlp." + router};
  block.experts = std::move(experts);
}

void share_expert(const std::string& name, int64_t width, BlockSpec& block) {
  const std::string module = block.name + ".mlp." + name;
  block.experts.value().has_shared = true;
  block.mlp.hidden_width = width;
  block.mlp.up.names = {module + ".gate_proj", module + ".up_proj"};
  block.mlp.down.names = {module + ".down_proj"};
}

}  // namespace strata::models
