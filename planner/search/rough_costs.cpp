#include "planner/search/rough_costs.h"

#include <algorithm>

namespace strata::planner {
namespace {

enum End : uint8_t { kEmbedding, kBlock, kHead };

}  // namespace

Line RoughCosts::turn_seconds(const Shape::Band& band, int number, int count, const Settings& settings,
                              int64_t micro_batch) {
  const UnitSeconds& all = seconds_of(band, settings.sequence, micro_batch);
  const auto& units = all.by_recompute[static_cast<int>(settings.recompute)];
  // In zero-bubble order the weights' gradients come later, by themselves.
  const double saved = settings.order == Order::zero_bubble ? 0 : all.saved_by_weight_gradients;
  return {(number == 0 ? units[kEmbedding] : 0) + (number == count - 1 ? units[kHead] : 0),
          units[kBlock] - saved};
}

const RoughCosts::UnitSeconds& RoughCosts::seconds_of(const Shape::Band& band, bool sequence,
                                                      int64_t micro_batch) {
  const Worker& worker = workers_[band.worker];
  const auto [entry, is_new] = seconds_.try_emplace({worker.pool, band.tensor, sequence, micro_batch});
  if (!is_new) return entry->second;
  const Crowd crowd = {band.tensor.on_node, band.tensor.in_site};
  const auto saved_by = [&](const std::vector<Work>& kernels, const std::vector<Work>& calls) {
    double seconds = 0;
    for (const Overlap& overlap :
         overlaps_of(calls, kernels, band.tensor, crowd, worker, cluster_, problem_.dtype))
      seconds += overlap.hidden_seconds - overlap.contention_seconds;
    return seconds;
  };
  const auto total = [&](const std::vector<Work>& calls) {
    double seconds = -saved_by(calls, calls);
    for (const Work& work : calls) {
      if (!work.is_collective()) {
        seconds += kernel_seconds(work, *worker.card, problem_.dtype, cluster_.software);
        continue;
      }
      const Traffic traffic =
          traffic_of(work.kind, work.bytes, 1.0 / band.tensor.members, band.tensor, worker, cluster_);
      seconds += link_seconds(traffic, crowd, worker, cluster_).total();
    }
    return seconds;
  };
  const SizedModel& model = problem_.sized({band.tensor.members, sequence}, micro_batch);
  for (int unit = 0, first_trained = model.cost.first_trained_unit(); unit < std::ssize(model.work); ++unit) {
    const UnitWork& work = model.work[unit];
    const End end = unit == 0 ? kEmbedding : unit + 1 == std::ssize(model.work) ? kHead : kBlock;
    const bool goes_back = unit >= first_trained;
    const double plain =
        total(work.forward) + (goes_back ? total(work.backward_input) + total(work.backward_weights) : 0);
    const auto add = [&](Recompute recompute, const std::vector<Work>& again) {
      entry->second.by_recompute[static_cast<int>(recompute)][end] +=
          end == kBlock ? (plain + (goes_back ? total(again) : 0)) / problem_.layers : plain;
    };
    if (end == kBlock && goes_back)
      entry->second.saved_by_weight_gradients +=
          saved_by(work.backward_weights, work.backward_input) / problem_.layers;
    add(Recompute::none, {});
    add(Recompute::selective, work.restore_cheap);
    add(Recompute::full, work.recompute);
  }
  return entry->second;
}

const std::vector<StageLinks>& RoughCosts::links_of(int shape, const Settings& settings) {
  const int group = settings.zero == 0 ? 1 : settings.shard_group;
  const auto [entry, is_new] = links_.try_emplace({shape, group});
  const std::vector<Shape::Stage>& stages = shapes_[shape].stages;
  for (size_t number = 0; is_new && number < stages.size(); ++number) {
    const Shape::Stage& stage = stages[number];
    const auto slowest = [&](CollectiveCost& cost, const Traffic& traffic, int worker) {
      const auto band = std::ranges::find(stage.bands, workers_[worker].pool, [&](const Shape::Band& each) {
        return workers_[each.worker].pool;
      });
      const Crowd crowd = (band == stage.bands.end() ? stage.bands.front() : *band).crowd;
      const LinkSeconds seconds = link_seconds(traffic, crowd, workers_[worker], cluster_);
      cost = {std::max(cost.per_byte, seconds.total() - seconds.latency),
              std::max(cost.latency, seconds.latency)};
    };
    const auto collective_cost = [&](int count, int step) {
      std::vector<int> members(count);
      for (int member = 0; member < count; ++member)
        members[member] = stage.workers[size_t{1} * member * step * stage.tensor];
      const std::vector<Reach> reaches = reaches_of(members, workers_);
      CollectiveCost cost;
      for (int member = 0; member < count; ++member) {
        const Worker& worker = workers_[members[member]];
        if (member == 0 || worker.pool != workers_[members[member - 1]].pool)
          slowest(cost, traffic_of(Work::Kind::all_gather, 1, 1.0 / count, reaches[member], worker, cluster_),
                  members[member]);
      }
      return cost;
    };
    const int sharers = group == 0 ? stage.replicas() : std::clamp(group / stage.tensor, 1, stage.replicas());
    StageLinks links = {
        collective_cost(sharers, 1), collective_cost(stage.replicas() / sharers, sharers), {}, sharers};
    const Shape::Stage& next = stages[(number + 1) % stages.size()];
    for (const auto& [own, far] : {std::pair(stage.workers.front(), next.workers.front()),
                                   {stage.workers.back(), next.workers.back()}}) {
      slowest(links.next, traffic_of(1, workers_[own], workers_[far], cluster_), own);
      slowest(links.next, traffic_of(1, workers_[far], workers_[own], cluster_), far);
    }
    entry->second.push_back(links);
  }
  return entry->second;
}

}  // namespace strata::planner
