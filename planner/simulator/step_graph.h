#pragma once

// The cohorts' steady programs, as the tasks of one timeline.

#include <array>
#include <unordered_map>
#include <vector>

#include "planner/simulator/action_costs.h"

namespace strata::planner {

// A stream keeps its order, and an action waits as it does in the engine. A collective is one task for all
// its members, and a message starts when both ends have come to it, and is over when it is for both.
//
// On GPUs each of NCCL's kernels also waits for the one issued before it to start. A unit's call is one task,
// so its first collective counts as starting with it, and its last as starting at its end.
class StepGraph {
 public:
  // The tasks with which an action begins and ends.
  struct Span {
    int first = Timeline::kNone;
    int last = Timeline::kNone;
  };

  // Runs so many steps in a row. Keeps references to all. There is a program for each cohort.
  StepGraph(const Scenario& scenario, const Cluster& cluster, const Cohorts& cohorts,
            const std::vector<Program>& programs, int steps);

  const Timeline& timeline() const { return timeline_; }
  const Demand& demand(int task) const { return demands_[timeline_.cost(task)].demand; }

  // For each action of the last step.
  const std::vector<Span>& spans(int cohort) const { return ranks_[cohort].spans; }

  // When the last step starts, and the task with which its results reach the last host.
  double start() const { return report_before_ == Timeline::kNone ? 0 : timeline_.end(report_before_); }
  int last_report() const;

 private:
  using Key = std::array<int64_t, 6>;
  struct Hash {
    size_t operator()(const Key& key) const;
  };
  template <typename Value>
  using Table = std::unordered_map<Key, Value, Hash>;

  struct Rank {
    std::vector<Span> spans;
    std::array<int, kStreamCount> last_on;       // each stream's last task
    std::array<int, kStreamCount> issued_after;  // the host's last task that each stream has waited for
    bool orders_launches = false;
    int last_launch = Timeline::kNone;    // ends when the last of NCCL's kernels starts
    std::vector<const Action*> partners;  // for each action, or empty: the call that it runs beside, or null
  };
  struct SharedDemand {
    Demand demand;
    int last_cohort = -1;  // that has joined it
  };
  // One of several tasks with the same demand, in the order that each cohort comes to them.
  struct Series {
    int demand = 0;
    std::vector<int> tasks;
    int cohort = -1;
    size_t next = 0;
  };

  void add_step();
  void add_action(int cohort, int index);
  int task_for(int cohort, const Action& action, const Action* partner);
  Span add_exchange(int cohort, const Action& action);

  const Scenario& scenario_;
  const Cohorts& cohorts_;
  const std::vector<Program>& programs_;
  ActionCosts costs_;
  Timeline timeline_;
  std::vector<Rank> ranks_;
  int report_before_ = Timeline::kNone;  // the first cohort's, in the step before the last
  std::vector<SharedDemand> demands_;
  Table<int> message_demands_;
  Table<Series> series_;
  Table<int> messages_;  // so far, by cohort, peer, direction and process group
  // Of this step: each end of a message, from when its cohort comes to it, and the far end that it needs.
  Table<Span> ends_;
  std::vector<std::pair<Key, Span>> far_ends_;
};

}  // namespace strata::planner
