#include "planner/simulator/cohorts.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <span>

#include "parallel/scheduler.h"

namespace strata::planner {
namespace {

using Signature = std::vector<int64_t>;
using ProcessGroups = std::vector<std::vector<int>>;

// Equal signatures get equal numbers, from 0.
int number_of(const Signature& signature, std::map<Signature, int>& numbers) {
  return numbers.try_emplace(signature, static_cast<int>(numbers.size())).first->second;
}

// Every process group of this kind in the job.
ProcessGroups process_groups_of(const Plan& plan, ProcessGroup kind) {
  ProcessGroups process_groups;
  if (kind == ProcessGroup::world || (kind == ProcessGroup::shard && plan.layout.rotates()))
    return {RankPlan(plan, 0).members(kind)};
  for (const Stage& stage : plan.layout.stages) {
    for (int place = 0; place < std::ssize(stage.ranks); ++place) {
      const Places places = places_of(kind, stage, place);
      if (places.first != place) continue;
      std::vector<int>& members = process_groups.emplace_back();
      for (int member = 0; member < places.count; ++member) members.push_back(stage.ranks[places.at(member)]);
    }
  }
  return process_groups;
}

std::vector<MicroBatchSize> sizes_of(const Scenario& scenario) {
  const Plan& plan = scenario.plan;
  const std::vector<int64_t> counts = cut_batch(plan.layout, scenario.sequences, plan.micro_batches);
  const int degree = plan.layout.stages.front().expert;
  const int64_t most = std::ranges::max(counts);
  std::vector<MicroBatchSize> sizes;
  sizes.reserve(counts.size());
  for (auto first = counts.begin(); first != counts.end(); first += degree) {
    const int64_t exchanged = std::reduce(first, first + degree);
    for (const int64_t own : std::span(first, degree))
      sizes.push_back(degree > 1 ? MicroBatchSize{own, most, exchanged} : MicroBatchSize{own});
  }
  return sizes;
}

std::vector<int64_t> kinds_of(const Stage& stage, const std::vector<MicroBatchSize>& sizes) {
  std::vector<int64_t> kinds;
  kinds.reserve(sizes.size());
  for (const MicroBatchSize& size : sizes) kinds.push_back(size.own);
  std::map<Signature, int> numbers;
  for (auto first = kinds.begin(); stage.expert > 1 && first != kinds.end();) {
    const auto end = first + std::min<int64_t>(stage.replicas(), kinds.end() - first);
    std::fill(first, end, number_of({first, end}, numbers));
    first = end;
  }
  return kinds;
}

// For each replica: when it is busy, with how much, and whence and when that comes and goes.
std::vector<Signature> duties_of(const Scenario& scenario, const Schedule& schedule,
                                 const std::vector<MicroBatchSize>& sizes, int number) {
  const std::vector<Stage>& stages = scenario.plan.layout.stages;
  const auto count = static_cast<int>(stages.size());
  std::vector<Signature> duties(stages[number].replicas());
  for (int micro_batch = 0; micro_batch < scenario.plan.micro_batches; ++micro_batch) {
    const int replica = schedule.stages[number].replica_of[micro_batch];
    const Worker& own = scenario.workers[stages[number].rank_at(replica, 0)];
    Signature& duty = duties[replica];
    duty.push_back(sizes[micro_batch].own);
    duty.push_back(sizes[micro_batch].exchanged);
    duty.push_back(schedule.stages[number].turns.run_of(micro_batch));
    if (count == 1) continue;
    for (const int other : {(number + 1) % count, (number + count - 1) % count}) {
      const Worker& peer =
          scenario.workers[stages[other].rank_at(schedule.stages[other].replica_of[micro_batch], 0)];
      duty.push_back(schedule.stages[other].turns.run_of(micro_batch));
      duty.push_back(peer.node == own.node ? -1 - peer.pool : peer.pool);
    }
  }
  return duties;
}

std::vector<int> ordinals_of(const Stage& stage, const std::vector<int>& replica_of) {
  std::vector<int> taken(stage.replicas()), ordinals;
  ordinals.reserve(replica_of.size());
  for (const int replica : replica_of) ordinals.push_back(taken[replica]++);
  return ordinals;
}

// For each cohort.
std::vector<int> circles_of(const Cohorts& cohorts, const ProcessGroups& process_groups) {
  std::vector<int> leaders(cohorts.all.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](int cohort) {
    while (leaders[cohort] != cohort) cohort = leaders[cohort] = leaders[leaders[cohort]];
    return cohort;
  };
  for (const std::vector<int>& process_group : process_groups) {
    for (const int rank : process_group)
      leaders[leader_of(cohorts.of_rank[rank])] = leader_of(cohorts.of_rank[process_group.front()]);
  }
  for (int cohort = 0; cohort < std::ssize(leaders); ++cohort) leaders[cohort] = leader_of(cohort);
  return leaders;
}

void join_circles(Cohorts& cohorts, const std::array<ProcessGroups, kProcessGroupCount>& process_groups) {
  for (int kind = 0; kind < kProcessGroupCount; ++kind) {
    const std::vector<int> circles = circles_of(cohorts, process_groups[kind]);
    for (size_t cohort = 0; cohort < circles.size(); ++cohort)
      cohorts.all[cohort].circle[kind] = circles[cohort];
  }
  ProcessGroups of_units = process_groups[static_cast<int>(ProcessGroup::tensor)];
  std::ranges::copy(process_groups[static_cast<int>(ProcessGroup::expert)], std::back_inserter(of_units));
  const std::vector<int> circles = circles_of(cohorts, of_units);
  for (size_t cohort = 0; cohort < circles.size(); ++cohort)
    cohorts.all[cohort].expert_circle = circles[cohort];
}

}  // namespace

int64_t elements_of_experts(const ModelCost& model, const Stage& stage, int replica) {
  if (stage.expert_shares.empty()) return 0;
  int64_t elements = 0;
  for (const GroupCost& group : model.groups)
    elements += group.spec.holds_experts() ? group.elements_of(replica) : 0;
  return elements;
}

Cohorts find_cohorts(const Scenario& scenario, Merging merging) {
  const Layout& layout = scenario.plan.layout;
  std::array<ProcessGroups, kProcessGroupCount> process_groups;
  std::vector<std::array<Reach, kProcessGroupCount>> reaches(layout.rank_count());
  constexpr int kGather = static_cast<int>(ProcessGroup::gather);
  for (int kind = 0; kind < kGather; ++kind) {
    // Without expert parallelism, these would only tell apart ranks that behave alike.
    if (kind >= static_cast<int>(ProcessGroup::expert) && layout.stages.front().expert == 1) break;
    process_groups[kind] = process_groups_of(scenario.plan, static_cast<ProcessGroup>(kind));
    for (const std::vector<int>& process_group : process_groups[kind]) {
      const std::vector<Reach> found = reaches_of(process_group, scenario.workers);
      for (size_t member = 0; member < process_group.size(); ++member)
        reaches[process_group[member]][kind] = found[member];
    }
  }

  const Schedule schedule = scheduler_of(layout).schedule(scenario.plan, true);
  Cohorts cohorts = {.of_rank = std::vector<int>(layout.rank_count()), .sizes = sizes_of(scenario)};
  std::map<Signature, int> duty_numbers, cohort_numbers;
  for (int number = 0; number < layout.stage_count(); ++number) {
    const Stage& stage = layout.stages[number];
    cohorts.ordinals.push_back(ordinals_of(stage, schedule.stages[number].replica_of));
    cohorts.kinds.push_back(kinds_of(stage, cohorts.sizes));
    const std::vector<Signature> duties = duties_of(scenario, schedule, cohorts.sizes, number);
    for (int place = 0, duty = 0; place < std::ssize(stage.ranks); ++place) {
      const int replica = place / stage.tensor;
      if (place % stage.tensor == 0) duty = number_of(duties[replica], duty_numbers);
      const int rank = stage.ranks[place];
      Signature signature = {merging == Merging::none ? rank : -1,
                             number,
                             duty,
                             scenario.workers[rank].pool,
                             stage.state_shares[place % stage.state_shares.size()],
                             elements_of_experts(scenario.plan.models[number], stage, replica)};
      for (const Reach& reach : reaches[rank])
        signature.insert(signature.end(), {reach.on_node, reach.in_site, reach.nodes, reach.sites});
      const int found = cohorts.of_rank[rank] = number_of(signature, cohort_numbers);
      if (found == std::ssize(cohorts.all))
        cohorts.all.push_back({.stage = number, .replica = replica, .reach = reaches[rank]});
      cohorts.all[found].ranks.push_back(rank);
      ++cohorts.all[found].on_node[scenario.workers[rank].node];
    }
  }

  for (Cohort& cohort : cohorts.all)
    cohort.home = std::ranges::max_element(cohort.on_node, {}, &std::pair<const int, int>::second)->first;
  for (Cohort& cohort : cohorts.all) {
    const auto at_home = [&](int rank) { return scenario.workers[rank].node == cohort.home; };
    const Reach& reach =
        reaches[*std::ranges::find_if(cohort.ranks, at_home)][static_cast<int>(ProcessGroup::stage)];
    cohort.stage_crowd = {reach.on_node, reach.in_site};
  }
  join_circles(cohorts, process_groups);
  for (Cohort& cohort : cohorts.all) {
    using enum ProcessGroup;
    for (const auto& [copy, original] : {std::pair(gather, shard), std::pair(expert_gather, expert_shard)}) {
      cohort.reach[static_cast<int>(copy)] = cohort.reach[static_cast<int>(original)];
      cohort.circle[static_cast<int>(copy)] = cohort.circle[static_cast<int>(original)];
    }
  }
  return cohorts;
}

}  // namespace strata::planner
