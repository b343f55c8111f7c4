#include "planner/model_work.h"

#include <algorithm>
#include <tuple>

namespace strata::planner {
namespace {

bool does_the_same(const UnitWork& a, const UnitWork& b) {
  const auto figures = [](const Work& work) {
    return std::tie(work.kind, work.flops, work.bytes, work.score_bytes, work.axis, work.beside, work.is_fp8);
  };
  for (const auto calls : {&UnitWork::forward, &UnitWork::recompute, &UnitWork::restore_cheap,
                           &UnitWork::backward_input, &UnitWork::backward_weights}) {
    if (!std::ranges::equal(a.*calls, b.*calls, {}, figures, figures)) return false;
  }
  return std::ranges::equal(a.pieces, b.pieces, does_the_same);
}

}  // namespace

ModelWork::ModelWork(std::vector<UnitWork> units) {
  for (UnitWork& unit : units) {
    const auto same =
        std::ranges::find_if(kinds, [&](const UnitWork& kind) { return does_the_same(kind, unit); });
    kind_of.push_back(static_cast<int>(same - kinds.begin()));
    if (same == kinds.end()) kinds.push_back(std::move(unit));
  }
}

}  // namespace strata::planner
