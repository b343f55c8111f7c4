#include "planner/simulator/cohorts.h"

#include <algorithm>
#include <numeric>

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

// For each replica: when it is busy, with how much, and whence and when that comes and goes.
std::vector<Signature> duties_of(const Scenario& scenario, const Schedule& schedule, int number) {
  const std::vector<Stage>& stages = scenario.plan.layout.stages;
  const auto count = static_cast<int>(stages.size());
  std::vector<Signature> duties(stages[number].replicas());
  for (int micro_batch = 0; micro_batch < scenario.plan.micro_batches; ++micro_batch) {
    const int replica = schedule.stages[number].replica_of[micro_batch];
    const Worker& own = scenario.workers[stages[number].rank_at(replica, 0)];
    Signature& duty = duties[replica];
    duty.push_back(scenario.sequences_in(micro_batch));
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

void join_circles(Cohorts& cohorts, ProcessGroup kind, const ProcessGroups& process_groups) {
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
  for (int cohort = 0; cohort < std::ssize(leaders); ++cohort)
    cohorts.all[cohort].circle[static_cast<int>(kind)] = leader_of(cohort);
}

}  // namespace

Cohorts find_cohorts(const Scenario& scenario, Merging merging) {
  const Layout& layout = scenario.plan.layout;
  std::array<ProcessGroups, kProcessGroupCount> process_groups;
  std::vector<std::array<Reach, kProcessGroupCount>> reaches(layout.rank_count());
  constexpr int kGather = static_cast<int>(ProcessGroup::gather);
  for (int kind = 0; kind < kGather; ++kind) {
    process_groups[kind] = process_groups_of(scenario.plan, static_cast<ProcessGroup>(kind));
    for (const std::vector<int>& process_group : process_groups[kind]) {
      const std::vector<Reach> found = reaches_of(process_group, scenario.workers);
      for (size_t member = 0; member < process_group.size(); ++member)
        reaches[process_group[member]][kind] = found[member];
    }
  }

  const Schedule schedule = scheduler_of(layout).schedule(scenario.plan, true);
  Cohorts cohorts = {.of_rank = std::vector<int>(layout.rank_count())};
  std::map<Signature, int> duty_numbers, cohort_numbers;
  for (int number = 0; number < layout.stage_count(); ++number) {
    const Stage& stage = layout.stages[number];
    cohorts.ordinals.push_back(ordinals_of(stage, schedule.stages[number].replica_of));
    const std::vector<Signature> duties = duties_of(scenario, schedule, number);
    for (int place = 0, duty = 0; place < std::ssize(stage.ranks); ++place) {
      if (place % stage.tensor == 0) duty = number_of(duties[place / stage.tensor], duty_numbers);
      const int rank = stage.ranks[place];
      Signature signature = {merging == Merging::none ? rank : -1, number, duty, scenario.workers[rank].pool,
                             stage.state_shares[place % stage.state_shares.size()]};
      for (const Reach& reach : reaches[rank])
        signature.insert(signature.end(), {reach.on_node, reach.in_site, reach.nodes, reach.sites});
      const int found = cohorts.of_rank[rank] = number_of(signature, cohort_numbers);
      if (found == std::ssize(cohorts.all)) cohorts.all.push_back({.stage = number, .reach = reaches[rank]});
      cohorts.all[found].ranks.push_back(rank);
      ++cohorts.all[found].on_node[scenario.workers[rank].node];
    }
  }

  for (Cohort& cohort : cohorts.all)
    cohort.home = std::ranges::max_element(cohort.on_node, {}, &std::pair<const int, int>::second)->first;
  for (int kind = 0; kind < kGather; ++kind)
    join_circles(cohorts, static_cast<ProcessGroup>(kind), process_groups[kind]);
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
