#include "planner/search/rough_costs.h"

#include <algorithm>

#include "core/tensor.h"

namespace strata::planner {
namespace {

enum End : uint8_t { kEmbedding, kBlock, kHead };

// Expert-parallel replicas are neighbours.
UnitPeers peers_of(const Shape::Band& band, int degree) {
  UnitPeers peers = {.tensor = {band.tensor, {band.tensor.on_node, band.tensor.in_site}}};
  if (degree == 1) return peers;
  const int on_node = std::clamp(band.crowd.on_node / band.tensor.members, 1, degree),
            in_site = std::clamp(band.crowd.in_site / band.tensor.members, 1, degree);
  peers.expert = {{degree, on_node, in_site, static_cast<int>(divide_up(degree, on_node)),
                   static_cast<int>(divide_up(degree, in_site))},
                  band.crowd};
  return peers;
}

bool lies_on_one_node(const std::vector<Shape::Stage>& stages, const std::vector<Worker>& workers) {
  const int node = workers[stages.front().workers.front()].node;
  return std::ranges::all_of(stages, [&](const Shape::Stage& stage) {
    return std::ranges::all_of(stage.workers, [&](int worker) { return workers[worker].node == node; });
  });
}

}  // namespace

Line RoughCosts::turn_seconds(const Shape::Band& band, int number, int count, const Settings& settings,
                              int64_t micro_batch) {
  const UnitSeconds& all = seconds_of(band, settings, micro_batch);
  const auto& units = all.by_recompute[static_cast<int>(settings.recompute)];
  // In zero-bubble order the weights' gradients come later, by themselves.
  const double saved = settings.order == Order::zero_bubble ? 0 : all.saved_by_weight_gradients;
  return {(number == 0 ? units[kEmbedding] : 0) + (number == count - 1 ? units[kHead] : 0),
          units[kBlock] - saved};
}

const RoughCosts::UnitSeconds& RoughCosts::seconds_of(const Shape::Band& band, const Settings& settings,
                                                      int64_t micro_batch) {
  const Worker& worker = workers_[band.worker];
  const UnitPeers peers = peers_of(band, settings.expert);
  const auto [entry, is_new] =
      seconds_.try_emplace({worker.pool, band.tensor, peers.expert.reach, peers.expert.crowd.on_node,
                            settings.sequence, micro_batch});
  if (!is_new) return entry->second;
  const auto saved_by = [&](const std::vector<Work>& kernels, const std::vector<Work>& calls) {
    double seconds = 0;
    for (const Overlap& overlap : overlaps_of(calls, kernels, peers, worker, cluster_, problem_.dtype))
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
      const auto& [reach, crowd] = peers.along(work.axis);
      const Traffic traffic = traffic_of(work.kind, work.bytes, 1.0 / reach.members, reach, worker, cluster_);
      seconds += link_seconds(traffic, crowd, worker, cluster_).total();
    }
    return seconds;
  };
  const ModelWork& model =
      problem_.work({band.tensor.members, settings.sequence, settings.expert}, micro_batch);
  struct Passes {
    double forward, backward, saved;
    std::array<double, 3> again;  // for each Recompute
  };
  std::vector<Passes> kinds;
  kinds.reserve(model.kinds.size());
  for (const UnitWork& work : model.kinds) {
    kinds.push_back({total(work.forward),
                     total(work.backward_input) + total(work.backward_weights),
                     settings.expert > 1 ? 0 : saved_by(work.backward_weights, work.backward_input),
                     {0, total(work.restore_cheap), total(work.recompute)}});
  }
  const int first_trained = problem_.whole_cost().first_trained_unit();
  for (int unit = 0; unit < std::ssize(model.kind_of); ++unit) {
    const Passes& passes = kinds[model.kind_of[unit]];
    const End end = unit == 0 ? kEmbedding : unit + 1 == std::ssize(model.kind_of) ? kHead : kBlock;
    const bool goes_back = unit >= first_trained;
    const double plain = passes.forward + (goes_back ? passes.backward : 0);
    if (end == kBlock && goes_back) entry->second.saved_by_weight_gradients += passes.saved / problem_.layers;
    for (size_t recompute = 0; recompute < passes.again.size(); ++recompute) {
      entry->second.by_recompute[recompute][end] +=
          end == kBlock ? (plain + (goes_back ? passes.again[recompute] : 0)) / problem_.layers : plain;
    }
  }
  return entry->second;
}

const std::vector<StageLinks>& RoughCosts::links_of(int shape, const Settings& settings) {
  const int group = settings.zero == 0 ? 1 : settings.shard_group;
  const auto [entry, is_new] = links_.try_emplace({shape, group, settings.expert});
  const std::vector<Shape::Stage>& stages = shapes_[shape].stages;
  const Transport transport = problem_.job.parallel.transport;
  const bool compresses_all = is_new && lies_on_one_node(stages, workers_);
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
      const bool compresses = transport != Transport::fp32 && (compresses_all || reaches.front().nodes > 1);
      CollectiveCost cost, of_sum;
      for (int member = 0; member < count; ++member) {
        const Worker& worker = workers_[members[member]];
        if (member > 0 && worker.pool == workers_[members[member - 1]].pool) continue;
        slowest(cost, traffic_of(Work::Kind::all_gather, 1, 1.0 / count, reaches[member], worker, cluster_),
                members[member]);
        if (!compresses) continue;
        slowest(of_sum,
                compressed_traffic_of(Work::Kind::reduce_scatter, transport, 1, 1.0 / count, 1,
                                      reaches[member], worker, cluster_),
                members[member]);
      }
      cost.per_summed_byte = compresses ? of_sum.per_byte : cost.per_byte;
      return cost;
    };
    const int sharers = group == 0 ? stage.replicas() : std::clamp(group / stage.tensor, 1, stage.replicas());
    StageLinks links = {
        collective_cost(sharers, 1), collective_cost(stage.replicas() / sharers, sharers), {}, sharers};
    const int span = std::min(std::max(sharers, settings.expert), stage.replicas());
    links.expert_sharer_count = std::max(span / settings.expert, 1);
    if (problem_.fewest_experts > 0) {
      links.expert_sharers = collective_cost(links.expert_sharer_count, settings.expert);
      links.expert_copies = collective_cost(stage.replicas() / span, span);
    }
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
