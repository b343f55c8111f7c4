// When ranks tell each other their paces. The times are given.

#include "engine/recovery/paces.h"

#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

TEST(Paces, AreGatheredOnlyWhenOneChanges) {
  const Layout layout = {.stages = {{.ranks = {0, 2, 3}, .batch_shares = {1, 1, 1}}, {.ranks = {1}}}};
  struct Window {
    std::array<double, 4> seconds;
    bool is_gathered;
    double first_step = 1;  // takes so many times as long on the last rank
  };
  const Window windows[] = {
      {{1, 3, 1, 1}, false},      {{1, 3.3, 1.1, 1}, false, 9},
      {{1, 3, 1, 2}, false, 0.5},  // it was not slow throughout
      {{1, 3, 1, 2}, true},       {{1, 3, 1, 2}, false},
      {{1, 3, 1, 1}, true},       {{1, 6, 1, 1}, true},  // a rank without replicas
      {{1, 3, 1, 1}, true},       {{2, 3, 2, 2}, false},
  };
  on_ranks(4, [&](Site& site) {
    RankGroup& ranks = site.environment.world->ranks();
    PaceMeter meter(layout, 3, ranks);
    for (const Window& window : windows) {
      for (size_t step = 0; step < Pace::kSteps; ++step) {
        const double factor = step == 0 && ranks.rank() == 3 ? window.first_step : 1;
        EXPECT_EQ(meter.add_step(factor * window.seconds.at(ranks.rank())), step + 1 == Pace::kSteps);
      }
      const std::vector<Pace> paces = meter.exchange(/*are_wanted=*/false);
      EXPECT_EQ(paces.size(), window.is_gathered ? 4U : 0U) << &window - windows;
      for (size_t rank = 0; rank < paces.size(); ++rank)
        EXPECT_EQ(paces[rank].median, window.seconds.at(rank));
    }
    EXPECT_EQ(meter.exchange(/*are_wanted=*/ranks.rank() == 0).size(), 4U);
  });
}

}  // namespace
}  // namespace strata
