#include "parallel/round_robin/round_robin.h"

#include "parallel/round_robin/plan_rotation.h"
#include "parallel/round_robin/rotation.h"

namespace strata::inline parallel {
namespace {

class RoundRobin final : public Scheduler {
 public:
  void complete(Plan& plan) const override { plan_rotation(plan); }

  std::vector<bool> units_of(const Plan& plan, int /*stage*/) const override {
    return std::vector<bool>(plan.unit_count(), true);
  }

  Placement place(const RankPlan& rank_plan, int group) const override {
    const Stage& stage = rank_plan.stage();
    const Range whole = {
        0, slab_cuts(stage, 0, rank_plan.model().groups[group], rank_plan.plan().optimizer).back()};
    const Range owned = rank_plan.layout().owners.at(group) == rank_plan.rank() ? whole : Range();
    const bool frozen = rank_plan.model().groups[group].spec.frozen;
    const Range trained = frozen ? Range() : owned;
    return {.elements = whole.count,
            .shards = {whole.count},
            .shard = owned,
            .weights = whole,
            .gradient = trained,
            .shares_weights = true,
            .measured = trained,
            .saved = trained,
            .restored = trained,
            .frozen = frozen};
  }

  Schedule schedule(const Plan& plan, bool trains) const override { return Rotation(plan).schedule(trains); }

  Program add_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule) const override {
    return add_wave_transfers(std::move(program), rank_plan, schedule);
  }

  Program add_reductions(Program program, const RankPlan& rank_plan,
                         const Schedule& schedule) const override {
    return add_fences(add_owned_gradients(std::move(program), rank_plan, schedule), rank_plan, schedule);
  }

  std::function<bool(int, int)> forward_duties(const RankPlan& rank_plan) const override {
    return [rotation = Rotation(rank_plan.plan()), rank = rank_plan.rank()](int unit, int micro_batch) {
      return rotation.rank_of(rotation.forward_segment(unit), micro_batch) == rank;
    };
  }

  void verify(const Program& program, const Program& originals, const RankPlan& rank_plan) const override {
    verify_fences(program, rank_plan);
    verify_owned_gradients(originals, rank_plan);
  }
};

}  // namespace

const Scheduler& round_robin_scheduler() {
  static const RoundRobin scheduler;
  return scheduler;
}

}  // namespace strata::inline parallel
