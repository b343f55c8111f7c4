#include "parallel/layout.h"

#include <algorithm>
#include <queue>

#include "core/error.h"
#include "core/tensor.h"

namespace strata::inline parallel {
namespace {

// A stage or a segment, while blocks are handed out.
struct Load {
  int blocks = 0;
  double fixed_cost = 0;  // of the embedding or the head, in blocks
};

double cost_in_blocks(const std::vector<UnitCost>& units, const UnitCost& unit) {
  double all_blocks = 0;
  for (size_t i = 1; i + 1 < units.size(); ++i) all_blocks += units[i].flops_per_token;
  return all_blocks > 0 ? unit.flops_per_token * static_cast<double>(units.size() - 2) / all_blocks : 0;
}

// Hands out blocks until there are `total`, each to the lightest load. Of equal ones it takes the last, since
// later stages keep fewer activations.
void hand_out(std::vector<Load>& loads, int total) {
  for (const Load& load : loads) total -= load.blocks;
  STRATA_CHECK(total >= 0);
  const auto weight = [](const Load& load) { return load.blocks + load.fixed_cost; };
  for (; total > 0; --total) ++std::ranges::min_element(loads.rbegin(), loads.rend(), {}, weight)->blocks;
}

// Of a stage with expert_shares.
std::vector<int64_t> sequences_of_replicas(Stage stage, int64_t sequences) {
  stage.batch_shares = stage.expert_shares;
  std::vector<int64_t> counts(stage.replicas());
  for (const int replica : deal_micro_batches(stage, static_cast<int>(sequences))) ++counts[replica];
  return counts;
}

}  // namespace

int Layout::rank_count() const {
  size_t count = 0;
  for (const Stage& stage : stages) count += stage.ranks.size();
  return static_cast<int>(count);
}

int fewest_blocks(int stage, int stages, int virtual_stages) {
  return std::max(0, virtual_stages - (stage == 0 ? 1 : 0) - (stage == stages - 1 ? 1 : 0));
}

std::vector<int> balance_stages(const std::vector<UnitCost>& units, int stages, int virtual_stages) {
  std::vector<Load> loads(stages);
  for (int stage = 0; stage < stages; ++stage)
    loads[stage].blocks = fewest_blocks(stage, stages, virtual_stages);
  loads.front().fixed_cost += cost_in_blocks(units, units.front());
  loads.back().fixed_cost += cost_in_blocks(units, units.back());
  hand_out(loads, static_cast<int>(units.size()) - 2);

  std::vector<int> blocks(stages);
  for (int stage = 0; stage < stages; ++stage) blocks[stage] = loads[stage].blocks;
  return blocks;
}

std::vector<Segment> cut_segments(const std::vector<UnitCost>& units, const std::vector<int>& stage_blocks,
                                  int virtual_stages) {
  const auto stages = static_cast<int>(stage_blocks.size());
  std::vector<std::vector<Load>> loads(stages, std::vector<Load>(virtual_stages, {.blocks = 1}));
  Load &first = loads.front().front(), &last = loads.back().back();
  first.blocks = last.blocks = 0;
  first.fixed_cost += cost_in_blocks(units, units.front());
  last.fixed_cost += cost_in_blocks(units, units.back());
  for (int stage = 0; stage < stages; ++stage) hand_out(loads[stage], stage_blocks[stage]);

  std::vector<Segment> segments;
  for (int segment = 0, end = 1; segment < stages * virtual_stages; ++segment) {
    const int first_unit = segment == 0 ? 0 : end;
    end += loads[segment % stages][segment / stages].blocks;
    segments.push_back({first_unit, end});
  }
  ++segments.back().end_unit;
  return segments;
}

std::vector<int> deal_micro_batches(const Stage& stage, int micro_batches) {
  std::vector<int64_t> next(stage.replicas(), 1);  // how many it has once it takes another
  const auto later = [&](int a, int b) {
    return std::pair(next[a] * stage.batch_shares[b], a) > std::pair(next[b] * stage.batch_shares[a], b);
  };
  std::priority_queue<int, std::vector<int>, decltype(later)> queue(later);
  for (int replica = 0; replica < stage.replicas(); ++replica) {
    if (stage.batch_shares[replica] > 0) queue.push(replica);
  }
  std::vector<int> replicas(micro_batches);
  for (int& replica : replicas) {
    replica = queue.top();
    queue.pop();
    ++next[replica];
    queue.push(replica);
  }
  return replicas;
}

// The longer ones come first, where replicas are dealt one each.
std::vector<int64_t> cut_batch(const Layout& layout, int64_t sequences, int micro_batches) {
  const Stage& stage = layout.stages.front();
  const std::vector<int64_t> counts =
      stage.expert_shares.empty() ? std::vector{sequences} : sequences_of_replicas(stage, sequences);
  const int64_t turns = micro_batches / std::ssize(counts);
  std::vector<int64_t> sizes;
  sizes.reserve(micro_batches);
  for (int64_t turn = 0; turn < turns; ++turn) {
    for (const int64_t count : counts) sizes.push_back(count / turns + (turn < count % turns ? 1 : 0));
  }
  return sizes;
}

int64_t fewest_micro_batches(const Layout& layout, int64_t sequences, int64_t most) {
  const Stage& stage = layout.stages.front();
  if (stage.expert_shares.empty()) return divide_up(sequences, most);
  return divide_up(std::ranges::max(sequences_of_replicas(stage, sequences)), most) * stage.replicas();
}

}  // namespace strata::inline parallel
