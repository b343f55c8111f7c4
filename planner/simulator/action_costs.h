#pragma once

// What a cohort's actions ask of the resources that all cohorts share.

#include <map>
#include <vector>

#include "parallel/program.h"
#include "planner/simulator/cohorts.h"
#include "planner/simulator/spending.h"
#include "planner/simulator/timeline.h"

namespace strata::planner {

// Of one task, while it is put together.
struct Demand {
  double seconds = 0;            // if nothing that it uses is crowded
  std::map<int, double> busy;    // for how many seconds it keeps each resource
  std::map<int, double> blocks;  // and what share of these it holds throughout
  Spending spending;
  bool has_collectives = false;  // of a unit's call

  // The two run in step, as the members of a collective do.
  void join(const Demand& other);

  Timeline::Cost cost() const;
};

// Each cohort has its card's compute, memory, link and PCIe. The nodes that cohorts call home have cores,
// memory, a network port and a disk, and each site has an uplink.
class ActionCosts {
 public:
  // Keeps references to all three.
  ActionCosts(const Scenario& scenario, const Cluster& cluster, const Cohorts& cohorts);

  int resource_count() const { return resource_count_; }

  // Of any action but an exchange. Copies and kernels are costed by the bytes that they bind in each tier.
  // `partner` is the unit's call that this one runs beside, or null.
  Demand of_action(int cohort, const Program& program, const Action& action, const Action* partner) const;

  // Of one of the `messages` of an exchange.
  Demand of_message(int cohort, double bytes, bool is_activation, int peer, bool sends,
                    size_t messages) const;

 private:
  enum class Way : uint8_t { out, in, both };
  class Builder;

  Demand of_unit(int cohort, const Action& action, const Action* partner) const;
  Demand of_collective(int cohort, const Program& program, const Action& action) const;

  const Scenario& scenario_;
  const Cluster& cluster_;
  const Cohorts& cohorts_;
  std::map<int, int> node_resources_, site_resources_;  // the first of each
  int resource_count_ = 0;
};

}  // namespace strata::planner
