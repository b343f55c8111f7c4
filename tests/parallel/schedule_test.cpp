#include <algorithm>
#include <map>
#include <optional>

#include "tests/parallel/plans.h"
#include "tests/support.h"

namespace strata {
namespace {

// Times the finished steady-step programs of a plain pipeline, sharing nothing with the schedule's clock.
// Each pass of a block takes 1, and all else nothing. Streams are FIFO, waits hold, and a message passes only
// once both ends are in their exchanges.
class Stopwatch {
 public:
  Stopwatch(const AllPrograms& programs, const Plan& plan) : last_unit_(plan.unit_count() - 1) {
    for (const auto& own : programs)
      ranks_.push_back({&own.at(1).actions, std::vector<std::optional<int>>(own.at(1).actions.size())});
    for (bool advanced = true; advanced;) {
      advanced = false;
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) advanced = advance(rank) || advanced;
    }
  }

  int step_time() const {
    int time = 0;
    for (const Rank& rank : ranks_) time = std::max(time, rank.ends.back().value());
    return time;
  }

 private:
  struct Rank {
    const std::vector<Action>* actions;
    std::vector<std::optional<int>> ends;
  };

  std::optional<int> ready_at(const Rank& rank, int index) const {
    const Action& action = (*rank.actions)[index];
    std::vector<int> needed;
    for (const ActionRef& wait : action.waits) {
      if (wait.program == 1 && wait.action < index) needed.push_back(wait.action);
    }
    for (int before = index - 1; before >= 0; --before) {
      if ((*rank.actions)[before].stream != action.stream) continue;
      needed.push_back(before);
      break;
    }
    int time = 0;
    for (const int other : needed) {
      if (!rank.ends[other]) return {};
      time = std::max(time, *rank.ends[other]);
    }
    return time;
  }

  bool advance(int number) {
    Rank& rank = ranks_[number];
    bool advanced = false;
    for (int index = 0; index < std::ssize(rank.ends); ++index) {
      const Action& action = (*rank.actions)[index];
      const std::optional<int> start = rank.ends[index] ? std::nullopt : ready_at(rank, index);
      if (!start) continue;
      std::optional<int> end = *start + (action.unit > 0 && action.unit < last_unit_ ? 1 : 0);
      for (const Binding& binding : action.bindings) {
        if (binding.peer < 0) continue;
        std::vector<int>&own = posted_[{number, binding.peer, binding.role}],
        &theirs = posted_[{binding.peer, number, binding.role == Role::source ? Role::target : Role::source}];
        const auto [place, is_new] = places_.try_emplace(&binding, own.size());
        if (is_new) own.push_back(*start);
        advanced = advanced || is_new;
        end = end && place->second < theirs.size() ? std::optional(std::max(*end, theirs[place->second]))
                                                   : std::nullopt;
      }
      rank.ends[index] = end;
      advanced = advanced || end.has_value();
    }
    return advanced;
  }

  int last_unit_;
  std::vector<Rank> ranks_;
  std::map<std::tuple<int, int, Role>, std::vector<int>> posted_;  // when each message to or from a peer was
  std::map<const Binding*, size_t> places_;                        // among those
};

TEST(IdleTime, EqualsEachSchedulesFormula) {
  for (const int stages : {2, 4, 5}) {
    for (const int rounds : {2, 4}) {
      constexpr int kPass = 6;  // the blocks of a stage: the time of its F, of its B and of its W
      const int micro_batches = stages * rounds;
      const auto idle = [&](Order order, int virtual_stages = 1, int wave = 1) {
        const Plan plan = even_plan({.pipeline = stages,
                                     .order = order,
                                     .virtual_stages = virtual_stages,
                                     .wave = wave,
                                     .blocks = stages * kPass,
                                     .micro_batches = micro_batches});
        return Stopwatch(compile_all(plan), plan).step_time() - micro_batches * 3 * kPass;
      };
      SCOPED_TRACE(std::to_string(stages) + " stages, " + std::to_string(micro_batches) + " micro-batches");
      // (P - 1)(F + B + W), less one block's W for each: the gradient leaves before that is done.
      EXPECT_EQ(idle(Order::one_f_one_b), (stages - 1) * (3 * kPass - 1));
      EXPECT_EQ(idle(Order::zero_bubble), (stages - 1) * kPass);
      for (const int each : {2, 3}) {
        EXPECT_EQ(idle(Order::interleaved, each), (stages - 1) * 3 * kPass / each);
        EXPECT_EQ(idle(Order::layer_major, each, micro_batches), (stages - 1) * 3 * kPass / each);
        EXPECT_EQ(idle(Order::layer_major, each, stages), rounds * (stages - 1) * 3 * kPass / each);
      }
    }
  }
}

std::vector<UnitCost> units_of(int blocks, double head_in_blocks) {
  std::vector<UnitCost> units(blocks + 2, {.flops_per_token = 10});
  units.front().flops_per_token = 0;
  units.back().flops_per_token = 10 * head_in_blocks;
  return units;
}

TEST(Stages, AreBalancedCountingTheHead) {
  EXPECT_EQ(balance_stages(units_of(12, 5.2), 2, 1), (std::vector{9, 3}));
  EXPECT_EQ(balance_stages(units_of(32, 2.4), 4, 1), (std::vector{8, 9, 9, 6}));
  EXPECT_EQ(balance_stages(units_of(6, 30), 3, 1), (std::vector{3, 3, 0}));
  EXPECT_EQ(balance_stages(units_of(6, 30), 3, 2), (std::vector{2, 3, 1}));
}

TEST(Replicas, GetTheirSharesOfTheMicroBatches) {
  const Stage stage = {.ranks = {0, 1, 2}, .batch_shares = {3, 0, 1}};
  EXPECT_EQ(deal_micro_batches(stage, 8), (std::vector{0, 0, 0, 2, 0, 0, 0, 2}));
}

}  // namespace
}  // namespace strata
