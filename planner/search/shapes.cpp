#include "planner/search/shapes.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <span>

namespace strata::planner {
namespace {

using Workers = std::vector<int>;
using Pools = std::vector<Workers>;  // none is empty
using Stages = std::vector<Shape::Stage>;

constexpr size_t kMostPoolsToPermute = 3;
constexpr size_t kMostPoolsToDrop = 6;

std::vector<int> divisors_of(int number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

Workers joined(std::span<const Workers> pools) {
  Workers all;
  for (const Workers& pool : pools) all.insert(all.end(), pool.begin(), pool.end());
  return all;
}

void append_equal_stages(Stages& stages, std::span<const int> workers, int count, int tensor) {
  const size_t size = workers.size() / count;
  for (size_t first = 0; first < workers.size(); first += size)
    stages.push_back({{workers.begin() + first, workers.begin() + first + size}, tensor});
}

class Lister {
 public:
  explicit Lister(const Problem& problem)
      : problem_(problem), given_(problem.given), workers_(problem.workers), all_(workers_.size()) {
    std::iota(all_.begin(), all_.end(), 0);
    degrees_ = given_.tensor ? std::vector{*given_.tensor} : divisors_of(problem.most_tensor_ranks);
  }

  std::vector<Shape> list() && {
    if (given_.order == Order::round_robin) return {};
    if (given_.has_layout()) {
      add_given();
      return std::move(shapes_);
    }
    add_even(all_, true);
    if (std::ssize(workers_) <= kFewCards) {
      add_every_arrangement();
    } else {
      for (const Pools& subset : subsets()) {
        for (const Pools& order : orders_of(subset)) add_cuts(order);
      }
    }
    return std::move(shapes_);
  }

 private:
  double speed_of(int worker) const { return arithmetic_of(*workers_[worker].card, problem_.dtype).products; }
  int64_t memory_of(int worker) const {
    return RankLimits::of_size(workers_[worker], Communicators::of_replicas(2))
        .allowed[static_cast<int>(Tier::device)];
  }

  void add_given() {
    Stages stages;
    for (const Choice::Stage& stage : given_.stages) stages.push_back({stage.workers, stage.tensor});
    const bool is_listed = !stages.empty();
    if (!is_listed) {
      append_equal_stages(stages, std::span(all_).first(*given_.data * *given_.tensor * *given_.pipeline),
                          *given_.pipeline, *given_.tensor);
    }
    add(std::move(stages), !is_listed);
  }

  bool suits_replicas(std::span<const int> workers, int tensor) const {
    if (workers.size() % tensor != 0) return false;
    for (size_t place = 0; place < workers.size(); ++place) {
      const Worker &own = workers_[workers[place]], &first = workers_[workers[place - place % tensor]];
      if (own.node != first.node || own.pool != first.pool) return false;
    }
    return true;
  }

  void add_even(std::span<const int> workers, bool is_even) {
    for (const int tensor : degrees_) {
      if (is_even ? workers.size() % tensor != 0 : !suits_replicas(workers, tensor)) continue;
      for (const int count : divisors_of(static_cast<int>(workers.size()) / tensor)) {
        if (count > problem_.layers + 2) break;
        Stages stages;
        append_equal_stages(stages, workers, count, tensor);
        add(std::move(stages), is_even);
      }
    }
  }

  // Some cards in any order, cut anywhere, with any tensor degrees.
  void add_every_arrangement() {
    for (unsigned mask = 1; mask < 1U << workers_.size(); ++mask) {
      Workers order;
      for (const int worker : all_) {
        if ((mask >> worker & 1U) != 0) order.push_back(worker);
      }
      do {
        cut_anywhere({}, order);
      } while (std::next_permutation(order.begin(), order.end()));
    }
  }

  void cut_anywhere(const Stages& before, std::span<const int> rest) {
    if (rest.empty()) return add(before, false);
    for (size_t size = 1; size <= rest.size() && std::is_sorted(rest.begin(), rest.begin() + size); ++size) {
      for (const int tensor : degrees_) {
        if (!suits_replicas(rest.first(size), tensor)) continue;
        Stages stages = before;
        append_equal_stages(stages, rest.first(size), 1, tensor);
        cut_anywhere(stages, rest.subspan(size));
      }
    }
  }

  // All cards; without the slowest, the smallest or the worst connected; and each site, pool, node and card
  // alone.
  std::set<Pools> subsets() const {
    Pools pools;
    for (const int worker : all_) {
      pools.resize(std::max<size_t>(pools.size(), workers_[worker].pool + 1));
      pools[workers_[worker].pool].push_back(worker);
    }
    for (Workers& pool : pools)
      std::ranges::stable_sort(pool, {}, [&](int worker) { return workers_[worker].node; });
    std::set<Pools> subsets = {pools};
    if (problem_.uses_all_cards) return subsets;

    const auto drop_by = [&](const auto& worth) {
      Pools left = pools;
      for (size_t dropped = 0; dropped < kMostPoolsToDrop && left.size() > 1; ++dropped) {
        left.erase(
            std::ranges::min_element(left, {}, [&](const Workers& pool) { return worth(pool.front()); }));
        subsets.insert(left);
      }
    };
    drop_by([&](int worker) { return speed_of(worker); });
    drop_by([&](int worker) { return memory_of(worker); });
    drop_by([&](int worker) { return workers_[worker].group->network_rate; });

    std::map<int, Pools> sites;
    for (const Workers& pool : pools) {
      sites[workers_[pool.front()].site].push_back(pool);
      subsets.insert(Pools(1, pool));
      const auto on_first_node = std::ranges::count(pool, workers_[pool.front()].node,
                                                    [&](int worker) { return workers_[worker].node; });
      for (size_t size = 1; size < pool.size(); size *= 2) {
        if (size == 1 || 4 * size > pool.size())
          subsets.insert(Pools(1, Workers(pool.begin(), pool.begin() + size)));
      }
      subsets.insert(Pools(1, Workers(pool.begin(), pool.begin() + on_first_node)));
    }
    for (const auto& [site, own] : sites) subsets.insert(own);
    return subsets;
  }

  // Each keeps a site's pools together.
  std::set<Pools> orders_of(Pools pools) const {
    std::set<Pools> orders = {pools};
    const auto add_by = [&](const auto& worth) {
      std::ranges::stable_sort(pools, {}, [&](const Workers& pool) {
        return std::pair(workers_[pool.front()].site, -static_cast<double>(worth(pool.front())));
      });
      orders.insert(pools);
      orders.emplace(pools.rbegin(), pools.rend());
    };
    add_by([&](int worker) { return speed_of(worker); });
    add_by([&](int worker) { return memory_of(worker); });
    add_by([&](int worker) { return workers_[worker].group->network_rate; });
    if (pools.size() > kMostPoolsToPermute) return orders;
    std::sort(pools.begin(), pools.end());
    do {
      orders.insert(pools);
    } while (std::next_permutation(pools.begin(), pools.end()));
    return orders;
  }

  void add_cuts(const Pools& pools) {
    const Workers all = joined(pools);
    add_even(all, false);
    for (const int tensor : degrees_) add_with_given_replicas(all, tensor);
    if (pools.size() == 1) return;

    add_blocks(pools);
    Pools sites;
    for (size_t pool = 0; pool < pools.size(); ++pool) {
      if (pool == 0 || workers_[pools[pool].front()].site != workers_[pools[pool - 1].front()].site)
        sites.emplace_back();
      sites.back().insert(sites.back().end(), pools[pool].begin(), pools[pool].end());
      if (pool > 0 && pools.size() <= kMostPoolsToDrop)
        add_blocks({joined(std::span(pools).first(pool)), joined(std::span(pools).subspan(pool))});
    }
    if (sites.size() > 1) add_blocks(sites);
  }

  // The job's degrees may not divide the cards, and then leave the last ones out.
  void add_with_given_replicas(std::span<const int> workers, int tensor) {
    if (!given_.data && !given_.pipeline && given_.expert <= 1) return;
    const size_t unit =
        size_t{1} * given_.data.value_or(given_.expert.value_or(1)) * given_.pipeline.value_or(1) * tensor;
    if (workers.size() >= unit) add_even(workers.first(workers.size() / unit * unit), false);
  }

  // No stage crosses from one block into the next. Each block takes the highest tensor degree that it can, up
  // to a common one, and stages with about as many replicas as all others.
  void add_blocks(const Pools& blocks) {
    for (const int most : degrees_) {
      std::vector<int> tensors;
      std::set<int> targets;
      for (const Workers& block : blocks) {
        int tensor = 0;
        for (const int degree : degrees_)
          tensor = degree <= most && suits_replicas(block, degree) ? degree : tensor;
        if (tensor == 0) return;
        tensors.push_back(tensor);
        for (const int replicas : divisors_of(static_cast<int>(block.size()) / tensor))
          targets.insert(replicas);
      }
      if (std::ranges::max(tensors) < most) continue;
      for (const int target : targets) {
        Stages stages;
        for (size_t block = 0; block < blocks.size() && std::ssize(stages) <= problem_.layers; ++block) {
          const int replicas = static_cast<int>(blocks[block].size()) / tensors[block];
          const int each = std::ranges::min(divisors_of(replicas), {}, [&](int divisor) {
            return std::abs(std::log(static_cast<double>(divisor) / target));
          });
          append_equal_stages(stages, blocks[block], replicas / each, tensors[block]);
        }
        if (std::ssize(stages) <= problem_.layers) add(std::move(stages), false);
      }
    }
  }

  bool agrees_with_job(const Shape& shape) const {
    const auto count = static_cast<int>(shape.stages.size());
    if (given_.has_layout()) return true;
    if (count > problem_.layers + 2 || given_.pipeline.value_or(count) != count) return false;
    if (problem_.uses_all_cards && shape.ranks < std::ssize(workers_)) return false;
    // Asking to shard is asking for replicas, where there are cards for them.
    const bool wants_replicas =
        (given_.zero > 0 || given_.shard_group > 1) && !given_.data &&
        std::ssize(workers_) >= 2 * given_.tensor.value_or(1) * given_.pipeline.value_or(1);
    if (wants_replicas &&
        std::ranges::none_of(shape.stages, [](const auto& stage) { return stage.replicas() > 1; }))
      return false;
    return std::ranges::all_of(shape.stages, [&](const Shape::Stage& stage) {
      return given_.data.value_or(stage.replicas()) == stage.replicas() &&
             stage.replicas() % given_.expert.value_or(1) == 0 &&
             (stage.replicas() <= problem_.sequences || !shape.is_even);
    });
  }

  // Shapes that differ only in which of some equal cards or nodes they take have the same.
  std::vector<int> signature_of(const Shape& shape) const {
    std::vector<int> signature = {shape.is_even ? 1 : 0};
    std::map<int, int> nodes;
    for (const Shape::Stage& stage : shape.stages) {
      signature.push_back(-stage.tensor);
      for (const int worker : stage.workers) {
        signature.push_back(workers_[worker].pool);
        signature.push_back(
            nodes.try_emplace(workers_[worker].node, static_cast<int>(nodes.size())).first->second);
      }
    }
    return signature;
  }

  void find_bands(Shape::Stage& stage, const std::vector<int>& node_ranks) const {
    std::map<int, int> on_node, in_site;
    for (const int worker : stage.workers) {
      ++on_node[workers_[worker].node];
      ++in_site[workers_[worker].site];
    }
    const bool merges = std::ssize(workers_) > kFewCards && given_.stages.empty();
    for (int replica = 0; replica < stage.replicas(); ++replica) {
      const std::span<const int> own =
          std::span(stage.workers).subspan(size_t{1} * replica * stage.tensor, stage.tensor);
      const int slowest = std::ranges::min(own, {}, [&](int worker) { return speed_of(worker); });
      const Worker& worker = workers_[slowest];
      if (!merges || stage.bands.empty() || workers_[stage.bands.back().worker].pool != worker.pool) {
        stage.bands.push_back(
            {.worker = slowest,
             .smallest = std::ranges::min(own, {}, [&](int each) { return memory_of(each); }),
             .tensor = reaches_of(own, workers_).front(),
             .crowd = {on_node[worker.node], in_site[worker.site]},
             .node_ranks = node_ranks[worker.node]});
      }
      ++stage.bands.back().replicas;
    }
  }

  Shape::Kind kind_of(const Stages& stages) const {
    using enum Shape::Kind;
    const auto is_mixed = [&](const Shape::Stage& stage) {
      return std::ranges::any_of(stage.bands, [&](const Shape::Band& band) {
        return workers_[band.worker].pool != workers_[stage.workers.front()].pool;
      });
    };
    const Shape::Stage& first = stages.front();
    if (stages.size() == 1) return is_mixed(first) ? mixed_replicas : replicas;
    Shape::Kind kind = pipeline;
    for (const Shape::Stage& stage : stages) {
      if (stage.replicas() != first.replicas() || is_mixed(stage)) return ragged_pipeline;
      if (speed_of(stage.workers.front()) * stage.tensor != speed_of(first.workers.front()) * first.tensor)
        kind = mixed_pipeline;
    }
    return kind;
  }

  void add(Stages stages, bool is_even) {
    Shape shape = {.stages = std::move(stages), .is_even = is_even};
    std::vector<int> node_ranks(workers_.size());
    for (const Shape::Stage& stage : shape.stages) {
      shape.ranks += static_cast<int>(stage.workers.size());
      for (const int worker : stage.workers) ++node_ranks[workers_[worker].node];
    }
    if (!agrees_with_job(shape) || !seen_.insert(signature_of(shape)).second) return;
    for (Shape::Stage& stage : shape.stages) find_bands(stage, node_ranks);
    shape.kind = kind_of(shape.stages);
    shapes_.push_back(std::move(shape));
  }

  const Problem& problem_;
  const Given& given_;
  const std::vector<Worker>& workers_;
  Workers all_;
  std::vector<int> degrees_;
  std::set<std::vector<int>> seen_;
  std::vector<Shape> shapes_;
};

}  // namespace

std::vector<Shape> list_shapes(const Problem& problem) {
  return Lister(problem).list();
}

}  // namespace strata::planner
