#include <algorithm>
#include <span>

#include "parallel/schedule.h"

namespace strata::inline parallel {
namespace {

using Stages = std::vector<Schedule::Stage>;

// The longest runs in which no replica of these stages has more than `most`, and which do not cross `outer`.
Runs cut_runs(std::span<const Schedule::Stage> stages, int most, const Runs* outer = nullptr) {
  struct Count {
    int run = -1;
    int taken = 0;
  };
  const auto micro_batches = static_cast<int>(stages.front().replica_of.size());
  std::vector<std::vector<Count>> counts;
  for (const auto& stage : stages)
    counts.emplace_back(*std::max_element(stage.replica_of.begin(), stage.replica_of.end()) + 1);

  Runs runs;
  for (int next = 0; next < micro_batches; ++next) {
    bool starts = next == 0 || (outer != nullptr && outer->first(outer->run_of(next)) == next);
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      const Count& count = counts[stage][stages[stage].replica_of[next]];
      starts = starts || (count.run == runs.count() && count.taken == most);
    }
    runs.add(starts);
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      Count& count = counts[stage][stages[stage].replica_of[next]];
      count = {runs.count(), count.run == runs.count() ? count.taken + 1 : 1};
    }
  }
  return runs;
}

void add_visit(Schedule::Stage& stage, Pass pass, int segment, int first_turn, int turns = 1) {
  const int visit = stage.tasks.empty() ? 0 : stage.tasks.back().visit + 1;
  for (int turn = first_turn; turn < first_turn + turns; ++turn)
    stage.tasks.push_back({pass, segment, turn, visit});
}

// For each stage and turn: how many turns go forward before that one goes backward. It is all that the next
// stage needs for the same, and one more to work on meanwhile. With `feeds_wider` it is at least a whole
// further turn of the next stage.
std::vector<std::vector<int>> turns_ahead(const Stages& stages, bool feeds_wider) {
  std::vector<std::vector<int>> ahead(stages.size());
  for (size_t stage = stages.size(); stage-- > 0;) {
    const Runs& own = stages[stage].turns;
    for (int turn = 0; turn < own.count(); ++turn) {
      int last = turn;
      if (stage + 1 < stages.size()) {
        const Runs& next = stages[stage + 1].turns;
        const int next_ahead = ahead[stage + 1][next.run_of(own.end(turn) - 1)];
        const auto own_turn = [&](int next_turn) { return own.run_of(next.end(next_turn) - 1); };
        last = own_turn(next_ahead - 1) + 1;
        if (feeds_wider) last = std::max(last, own_turn(std::min(next_ahead, next.count() - 1)));
      }
      ahead[stage].push_back(std::min(last + 1, own.count()));
    }
  }
  return ahead;
}

// With `split`, stage s puts each weight gradient off by s turns, which keeps as many micro-batches alive as
// the first stage has anyway.
void one_f_one_b(Stages& stages, bool split, bool feeds_wider) {
  for (Schedule::Stage& stage : stages) stage.turns = cut_runs({&stage, 1}, 1);
  const std::vector<std::vector<int>> ahead = turns_ahead(stages, feeds_wider);
  for (int number = 0; number < std::ssize(stages); ++number) {
    Schedule::Stage& stage = stages[number];
    const int turns = stage.turns.count();
    int forwarded = 0, finished = 0;
    for (int turn = 0; turn < turns; ++turn) {
      while (forwarded < ahead[number][turn]) add_visit(stage, Pass::forward, number, forwarded++);
      add_visit(stage, split ? Pass::backward_input : Pass::backward, number, turn);
      const int due = turn + 1 == turns ? turns : turn + 1 - number;
      while (split && finished < due) add_visit(stage, Pass::backward_weights, number, finished++);
    }
  }
}

// Turns go in rounds of at least one for each stage. A round passes all of a stage's segments before the next
// round starts.
void interleaved(Stages& stages, int segments_each) {
  const Runs turns = cut_runs(stages, 1);
  const auto count = static_cast<int>(stages.size());
  const int rounds = std::max(1, turns.count() / count);
  const auto start_of = [&](int round) { return static_cast<int>(int64_t{turns.count()} * round / rounds); };
  std::vector<std::pair<int, int>> steps;  // how many segments of the stage lie before, and the turn
  int longest = 0;
  for (int round = 0; round < rounds; ++round) {
    longest = std::max(longest, start_of(round + 1) - start_of(round));
    for (int depth = 0; depth < segments_each; ++depth) {
      for (int turn = start_of(round); turn < start_of(round + 1); ++turn) steps.emplace_back(depth, turn);
    }
  }

  for (int number = 0; number < count; ++number) {
    Schedule::Stage& stage = stages[number];
    stage.turns = turns;
    const size_t warm_up =
        turns.count() < count ? steps.size() : 2 * (count - 1 - number) + (segments_each - 1) * longest;
    for (size_t step = 0, forwarded = 0; step < steps.size(); ++step) {
      for (; forwarded < std::min(step + warm_up + 1, steps.size()); ++forwarded)
        add_visit(stage, Pass::forward, steps[forwarded].first * count + number, steps[forwarded].second);
      add_visit(stage, Pass::backward, (segments_each - 1 - steps[step].first) * count + number,
                steps[step].second);
    }
  }
}

void layer_major(Stages& stages, int segments_each, int wave) {
  const Runs waves = cut_runs(stages, wave);
  const auto count = static_cast<int>(stages.size());
  for (int number = 0; number < count; ++number) {
    Schedule::Stage& stage = stages[number];
    stage.turns = cut_runs({&stage, 1}, 1, &waves);
    for (int next = 0; next < waves.count(); ++next) {
      const int first = stage.turns.run_of(waves.first(next));
      const int turns = stage.turns.run_of(waves.end(next) - 1) + 1 - first;
      for (int depth = 0; depth < segments_each; ++depth)
        add_visit(stage, Pass::forward, depth * count + number, first, turns);
      for (int depth = segments_each - 1; depth >= 0; --depth)
        add_visit(stage, Pass::backward, depth * count + number, first, turns);
    }
  }
}

}  // namespace

void order_tasks(const Plan& plan, Stages& stages) {
  const Layout& layout = plan.layout;
  const int segments_each = layout.segment_count() / layout.stage_count();
  if (layout.order == Order::layer_major) return layer_major(stages, segments_each, layout.wave);
  if (layout.order == Order::interleaved) return interleaved(stages, segments_each);
  // A gradient that is rounded whenever it leaves the device depends on the order, which must then stay the
  // one that stored runs have.
  one_f_one_b(stages, layout.order == Order::zero_bubble, plan.offload.gradient_dtype == DType::f32);
}

}  // namespace strata::inline parallel
