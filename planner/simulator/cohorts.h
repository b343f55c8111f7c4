#pragma once

// Ranks that behave alike, so that one of them can be simulated for all.

#include <array>
#include <map>
#include <vector>

#include "parallel/rank_plan.h"
#include "planner/cost_model.h"
#include "planner/simulator/scenario.h"

namespace strata::planner {

// Ranks of one stage, on equal hardware, that have the same share of the state and of the experts, are busy
// in the same turns, and reach their process groups and their neighbours over the same kinds of links.
struct Cohort {
  std::vector<int> ranks;  // the first stands for all
  int stage = 0;
  int replica = 0;             // of the first
  std::map<int, int> on_node;  // how many of them each node has
  int home = 0;                // a node that has the most
  Crowd stage_crowd;  // all ranks of its stage around that node, which exchange tokens at the same time
  std::array<Reach, kProcessGroupCount> reach;

  // The same for cohorts that have members in one process group, or are linked that way through others.
  std::array<int, kProcessGroupCount> circle = {};
  int expert_circle = 0;  // likewise, for those that meet in a call that exchanges tokens

  Crowd crowd() const { return {on_node.at(home), static_cast<int>(ranks.size())}; }
};

struct Cohorts {
  std::vector<Cohort> all;
  std::vector<int> of_rank;

  // By stage and micro-batch: how many its replica takes before it. Those of a cohort match by this number.
  std::vector<std::vector<int>> ordinals;

  std::vector<MicroBatchSize> sizes;  // of each micro-batch

  // By stage and micro-batch: a number that is the same for those that take the same time. Expert-parallel
  // replicas work in step, so all of a turn have one number.
  std::vector<std::vector<int64_t>> kinds;
};

enum class Merging : uint8_t { alike, none };

// What tells replicas with unequal numbers of experts apart.
int64_t elements_of_experts(const ModelCost& model, const Stage& stage, int replica);

Cohorts find_cohorts(const Scenario& scenario, Merging merging);

}  // namespace strata::planner
