#include "parallel/scheduler.h"

#include "core/error.h"
#include "core/tensor.h"
#include "parallel/passes/passes.h"
#include "parallel/round_robin/round_robin.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

Range granules_of(Range range, int64_t granule, int parts, int index) {
  const Range part = part_of(divide_up(range.count, granule), parts, index);
  return overlap({range.first + part.first * granule, part.count * granule}, range);
}

class Pipeline final : public Scheduler {
 public:
  std::vector<bool> units_of(const Plan& plan, int stage) const override {
    const Layout& layout = plan.layout;
    std::vector<bool> runs(plan.unit_count());
    for (int segment = stage; segment < layout.segment_count(); segment += layout.stage_count()) {
      const auto [first, end] = layout.segments[segment];
      std::fill(runs.begin() + first, runs.begin() + end, true);
    }
    return runs;
  }

  Placement place(const RankPlan& rank_plan, int group) const override {
    const Stage& stage = rank_plan.stage();
    const GroupCost& cost = rank_plan.model().groups[group];
    const std::vector<int64_t> cuts = slab_cuts(stage, rank_plan.place(), cost, rank_plan.plan().optimizer);
    const auto member_of = [&](ProcessGroup process_group) {
      const Places places = places_of(process_group, stage, rank_plan.place());
      return (rank_plan.place() - places.first) / places.step;
    };
    Placement placement = {.elements = cuts.back(), .sharers = sharers_of(cost.spec, stage)};
    for (size_t i = 1; i < cuts.size(); ++i) placement.shards.push_back(cuts[i] - cuts[i - 1]);
    const int sharer = placement.sharded() ? member_of(placement.sharers) : 0;
    const Range whole = {0, placement.elements};
    placement.shard = {cuts[sharer], placement.shards[sharer]};
    placement.gathers_weights = placement.sharded() && rank_plan.layout().shards_weights;
    placement.frozen = cost.spec.frozen;
    placement.scatters_gradient =
        !cost.spec.frozen && placement.sharded() && rank_plan.layout().shards_gradients;
    placement.weights = placement.gathers_weights ? placement.shard : whole;
    if (!cost.spec.frozen) placement.gradient = placement.scatters_gradient ? placement.shard : whole;
    if (group == rank_plan.model().tied_group && rank_plan.layout().stage_count() > 1)
      placement.tie = rank_plan.stage_number() == 0 ? Placement::Tie::lends : Placement::Tie::borrows;

    STRATA_CHECK(cost.spec.summed_over.data && cost.spec.summed_over.tensor == cost.spec.stays_whole());
    placement.copies = copies_of(cost.spec, stage);
    const int copies = places_of(placement.copies, stage, rank_plan.place()).count;
    placement.copy = member_of(placement.copies);
    placement.has_copies = copies > 1;
    if (!placement.frozen)
      placement.restored = granules_of(placement.shard, kPageElements, copies, placement.copy);
    if (!placement.updates()) return placement;
    placement.measured = granules_of(placement.shard, granule_of(cost.spec, rank_plan.plan().optimizer),
                                     copies, placement.copy);
    placement.saved = placement.restored;
    return placement;
  }

  Schedule schedule(const Plan& plan, bool trains) const override { return schedule_stages(plan, trains); }

  Program add_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule) const override {
    return add_stage_transfers(std::move(program), rank_plan, schedule);
  }

  Program add_reductions(Program program, const RankPlan& rank_plan,
                         const Schedule& /*schedule*/) const override {
    return add_tied_transfers(add_gradients(std::move(program), rank_plan), rank_plan);
  }

  std::function<bool(int, int)> forward_duties(const RankPlan& rank_plan) const override {
    return [&, replicas = deal_micro_batches(rank_plan.stage(), rank_plan.plan().micro_batches)](
               int unit, int micro_batch) {
      return rank_plan.runs(unit) && replicas[micro_batch] == rank_plan.replica();
    };
  }

  void verify(const Program& /*program*/, const Program& originals,
              const RankPlan& rank_plan) const override {
    verify_gradients(originals, rank_plan);
  }
};

}  // namespace

const Scheduler& scheduler_of(const Layout& layout) {
  static const Pipeline pipeline;
  return layout.rotates() ? round_robin_scheduler() : pipeline;
}

}  // namespace strata::inline parallel
