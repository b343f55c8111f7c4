#include "models/tuning.h"

#include <fnmatch.h>

#include <algorithm>

namespace strata::models {
namespace {

bool any_matches(const std::vector<std::string>& patterns, const std::string& name,
                 const std::vector<Spelling>& spellings, const auto& matches) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return matches(pattern, name) || std::ranges::any_of(spellings, [&](const Spelling& spelling) {
             return matches(pattern, spelling.spell(name));
           });
  });
}

}  // namespace

bool Tuning::freezes(const std::string& tensor) const {
  return lora || any_pattern_matches(freeze, tensor, spellings);
}

bool Tuning::adapts(const std::string& module) const {
  if (!lora || excludes(module)) return false;
  const std::string name = without_expert_number(module);
  if (!lora->experts && name.find(".experts.") != std::string::npos) return false;
  const auto is_target = [&](const std::string& each) {
    return lora->targets.empty() || any_matches(lora->targets, each, spellings, target_matches);
  };
  // As in PEFT, the names of the two halves stand for the experts' one matrix.
  const std::string owner = name.substr(0, name.rfind('.') + 1);
  return is_target(name) || (name.ends_with(".experts.gate_up_proj") && is_target(owner + "gate_proj") &&
                             is_target(owner + "up_proj"));
}

bool Tuning::excludes(const std::string& module) const {
  return any_pattern_matches(freeze, module + ".weight", spellings);
}

std::optional<Quantization> Tuning::quantization_of(const std::string& module) const {
  if ((!stored && !nf4) || !freezes(module + ".weight")) return std::nullopt;
  if (stored && (!nf4 || stored->format != Quantization::fp8) && stored->includes(module))
    return stored->format;
  return nf4 ? std::optional(Quantization::nf4) : std::nullopt;
}

bool pattern_matches(const std::string& pattern, const std::string& tensor) {
  return ::fnmatch(pattern.c_str(), tensor.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), tensor.c_str(), 0) == 0;
}

bool any_pattern_matches(const std::vector<std::string>& patterns, const std::string& tensor,
                         const std::vector<Spelling>& spellings) {
  return any_matches(patterns, without_expert_number(tensor), spellings, pattern_matches);
}

bool target_matches(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

}  // namespace strata::models
