#pragma once

// A point of the search, and the points around it.

#include <vector>

#include "planner/search/shapes.h"

namespace strata::planner {

struct Candidate {
  struct Stage {
    int layers = 0;
    std::vector<int64_t> batch_shares, state_shares;  // for each band
    Spared spared;

    auto operator<=>(const Stage&) const = default;
  };

  int shape = 0;
  Settings settings;          // 0 virtual stages are as many as the layers allow
  std::vector<Stage> stages;  // empty until they are balanced

  auto operator<=>(const Candidate&) const = default;
};

Choice choice_of(const Candidate& candidate, const Shape& shape, const Given& given);

enum class Breadth : uint8_t {
  glance,  // a few, to tell promising shapes from others
  all,
};

// The degrees of expert parallelism that a shape can have, which agree with the job's key.
std::vector<int> expert_degrees(const Problem& problem, const Shape& shape);

// Whether replicas that divide the experts may have unequal batch shares, whatever those are.
bool has_one_expert_group(const Settings& settings, const Shape& shape);

// The settings to try with a shape and such a degree, which agree with the job's keys.
std::vector<Settings> list_settings(const Problem& problem, const Shape& shape, int expert, Breadth breadth);

// Those that differ in one setting, one block's stage or one share. A changed setting comes once with the
// same stages, and once with none.
std::vector<Candidate> neighbours_of(const Candidate& candidate, const Problem& problem, const Shape& shape);

// Whether the stages have enough layers for their segments. Also brings equivalent candidates to one form.
bool normalize(Candidate& candidate, const Problem& problem, const Shape& shape);

}  // namespace strata::planner
