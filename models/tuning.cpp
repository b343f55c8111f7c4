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
  return lora || any_matches(freeze, tensor, spellings, pattern_matches);
}

bool Tuning::adapts(const std::string& module) const {
  if (!lora || excludes(module)) return false;
  return lora->targets.empty() || any_matches(lora->targets, module, spellings, target_matches);
}

bool Tuning::excludes(const std::string& module) const {
  return any_matches(freeze, module + ".weight", spellings, pattern_matches);
}

bool pattern_matches(const std::string& pattern, const std::string& tensor) {
  return ::fnmatch(pattern.c_str(), tensor.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), tensor.c_str(), 0) == 0;
}

bool target_matches(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

}  // namespace strata::models
