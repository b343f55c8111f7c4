#include "engine/optimizers/decay.h"

namespace strata::engine {

std::vector<std::vector<Range>> decayed_runs(const Model& model, const std::vector<std::string>& no_decay) {
  std::vector<std::vector<Range>> all;
  for (const models::ParameterGroup& group : model.groups) {
    std::vector<Range>& runs = all.emplace_back();
    int64_t first = 0;
    const auto end_run_at = [&](int64_t end) {
      if (end > first) runs.push_back({first, end - first});
    };
    for (const models::ParameterGroup::Member& member : group.members()) {
      if (!member.view.decayed ||
          !models::any_pattern_matches(no_decay, member.piece.parameter.name, model.naming.spellings))
        continue;
      const Range spared = group.extent_of(member);
      end_run_at(spared.first);
      first = spared.end();
    }
    end_run_at(group.decayed_elements());
  }
  return all;
}

}  // namespace strata::engine
